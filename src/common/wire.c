/*
 * wire.c
 *	  Encode names and column values for other nodes.
 *
 *		string		its bytes in the server's encoding, and a zero byte
 *		relation	string (schema), string (name)
 *		type		int32 OID if built in; else 0, string (schema), string (name)
 *		value		int32 length, -1 for NULL, and that many bytes
 *
 * A value of a built-in type travels as it is stored, without a varlena
 * header: that form is exact, costs nothing, and is the same in every version
 * that pg_upgrade connects.  Members have the same architecture and encoding.
 * Any other value may hold local OIDs, so it travels as a string.  The types'
 * send functions would not do, as they convert to the client's encoding.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/transam.h"
#include "access/tupmacs.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "libpq/pqformat.h"
#include "storage/lmgr.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "common/compat.h"
#include "common/wire.h"

static const struct
{
	const char *name;
	const char *value;
} text_settings[] = {
	{"search_path", "pg_catalog, pg_temp"},
	{"DateStyle", "ISO, MDY"},
	{"IntervalStyle", "postgres"},
	{"extra_float_digits", "1"},
	{"lc_monetary", "C"},
	{"standard_conforming_strings", "on"},
	{"transform_null_equals", "off"},
	{"array_nulls", "on"},
	{"xmloption", "content"},
};

bool
tippy_wire_names_object(Oid type)
{
	switch (type)
	{
		case ACLITEMOID:
		case ACLITEMARRAYOID:
		case REGCLASSOID:
		case REGCLASSARRAYOID:
		case REGCOLLATIONOID:
		case REGCOLLATIONARRAYOID:
		case REGCONFIGOID:
		case REGCONFIGARRAYOID:
		case REGDICTIONARYOID:
		case REGDICTIONARYARRAYOID:
		case REGNAMESPACEOID:
		case REGNAMESPACEARRAYOID:
		case REGOPERATOROID:
		case REGOPERATORARRAYOID:
		case REGOPEROID:
		case REGOPERARRAYOID:
		case REGPROCEDUREOID:
		case REGPROCEDUREARRAYOID:
		case REGPROCOID:
		case REGPROCARRAYOID:
		case REGROLEOID:
		case REGROLEARRAYOID:
		case REGTYPEOID:
		case REGTYPEARRAYOID:
			return true;
		default:
			return false;
	}
}

static bool
stored_form_is_portable(Oid type)
{
	Oid element = get_element_type(type);
	char kind;

	if (OidIsValid(element))
		type = element;
	if (type >= FirstGenbkiObjectId || tippy_wire_names_object(type))
		return false;
	kind = get_typtype(type);
	return kind != TYPTYPE_COMPOSITE && kind != TYPTYPE_PSEUDO;
}

void
tippy_wire_type(TippyWireType *wire, Oid type, int32 typmod)
{
	/* A domain's constraints were checked where the value was made. */
	wire->typmod = typmod;
	wire->type = getBaseTypeAndTypmod(type, &wire->typmod);
	get_typlenbyval(wire->type, &wire->length, &wire->byval);
	wire->as_text = !stored_form_is_portable(wire->type);
	if (wire->as_text)
	{
		Oid function;
		bool varlena;

		wire->uses_settings = !type_is_enum(wire->type);
		getTypeOutputInfo(wire->type, &function, &varlena);
		fmgr_info(function, &wire->output);
		getTypeInputInfo(wire->type, &function, &wire->ioparam);
		fmgr_info(function, &wire->input);
	}
}

static void
put_bytes(StringInfo out, const void *bytes, Size length)
{
	pq_sendint32(out, length);
	pq_sendbytes(out, bytes, (int) length);
}

void
tippy_wire_put_value(StringInfo out, TippyWireType *wire, Datum value, bool isnull)
{
	if (isnull)
		pq_sendint32(out, -1);
	else if (wire->as_text)
	{
		int level = wire->uses_settings ? tippy_wire_begin_text() : 0;
		char *string = OutputFunctionCall(&wire->output, value);

		if (wire->uses_settings)
			tippy_wire_end_text(level);
		put_bytes(out, string, strlen(string) + 1);
		pfree(string);
	}
	else if (wire->byval)
	{
		Datum stored;

		store_att_byval(&stored, value, wire->length);
		put_bytes(out, &stored, wire->length);
	}
	else if (wire->length > 0)
		put_bytes(out, DatumGetPointer(value), wire->length);
	else
	{
		struct varlena *plain = PG_DETOAST_DATUM_PACKED(value);

		put_bytes(out, VARDATA_ANY(plain), VARSIZE_ANY_EXHDR(plain));
		if ((Pointer) plain != DatumGetPointer(value))
			pfree(plain);
	}
}

Datum
tippy_wire_get_value(StringInfo in, TippyWireType *wire, bool *isnull)
{
	int length = (int) pq_getmsgint(in, 4);
	const char *bytes;
	Datum value;

	*isnull = length == -1;
	if (*isnull)
		return (Datum) 0;

	bytes = pq_getmsgbytes(in, length);
	if (wire->as_text ? length == 0 || bytes[length - 1] != '\0' : wire->length > 0 && length != wire->length)
		ereport(ERROR, (errcode(ERRCODE_PROTOCOL_VIOLATION),
						errmsg("another node sent a malformed value of type %u", wire->type)));

	if (wire->as_text)
	{
		int level = wire->uses_settings ? tippy_wire_begin_text() : 0;

		value = InputFunctionCall(&wire->input, unconstify(char *, bytes), wire->ioparam, wire->typmod);
		if (wire->uses_settings)
			tippy_wire_end_text(level);
	}
	else if (wire->byval)
	{
		Datum stored;

		memcpy(&stored, bytes, length);
		value = fetch_att(&stored, true, length);
	}
	else if (wire->length > 0)
		value = PointerGetDatum(memcpy(palloc(length), bytes, length));
	else
	{
		struct varlena *plain = palloc(VARHDRSZ + (Size) length);

		SET_VARSIZE(plain, VARHDRSZ + length);
		memcpy(VARDATA(plain), bytes, length);
		value = PointerGetDatum(plain);
	}
	return value;
}

void
tippy_wire_put_string(StringInfo out, const char *string)
{
	pq_sendbytes(out, string, (int) strlen(string) + 1);
}

const char *
tippy_wire_get_string(StringInfo in)
{
	Size left = in->len - in->cursor;

	return pq_getmsgbytes(in, (int) strnlen(in->data + in->cursor, left) + 1);
}

void
tippy_wire_put_relation(StringInfo out, Oid relid)
{
	char *name = get_rel_name(relid);

	if (name == NULL)
		elog(ERROR, "cache lookup failed for relation %u", relid);
	tippy_wire_put_string(out, get_namespace_name(get_rel_namespace(relid)));
	tippy_wire_put_string(out, name);
}

Oid
tippy_wire_get_relation(StringInfo in, int lockmode)
{
	char *schema = pstrdup(tippy_wire_get_string(in));
	char *name = pstrdup(tippy_wire_get_string(in));
	Oid namespace;

	/* The sender has checked the right to use the schema, if it is needed. */
	namespace = get_namespace_oid(schema, false);
	for (;;)
	{
		Oid relid = get_relname_relid(name, namespace);

		if (!OidIsValid(relid))
			ereport(ERROR,
					(errcode(ERRCODE_UNDEFINED_TABLE), errmsg("relation \"%s.%s\" does not exist", schema, name)));
		if (lockmode == NoLock)
			return relid;

		/* The name may have changed hands while we waited for the lock. */
		LockRelationOid(relid, lockmode);
		if (get_relname_relid(name, namespace) == relid)
			return relid;
		UnlockRelationOid(relid, lockmode);
	}
}

void
tippy_wire_put_type(StringInfo out, Oid type)
{
	HeapTuple tuple;

	pq_sendint32(out, type < FirstGenbkiObjectId ? type : InvalidOid);
	if (type < FirstGenbkiObjectId)
		return;

	tuple = SearchSysCache1(TYPEOID, ObjectIdGetDatum(type));
	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for type %u", type);
	tippy_wire_put_string(out, get_namespace_name(((Form_pg_type) GETSTRUCT(tuple))->typnamespace));
	tippy_wire_put_string(out, NameStr(((Form_pg_type) GETSTRUCT(tuple))->typname));
	ReleaseSysCache(tuple);
}

Oid
tippy_wire_get_type(StringInfo in)
{
	Oid type = pq_getmsgint(in, 4);
	const char *schema;
	const char *name;

	if (OidIsValid(type))
		return type;

	schema = tippy_wire_get_string(in);
	name = tippy_wire_get_string(in);
	type = GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum(name),
						   ObjectIdGetDatum(get_namespace_oid(schema, false)));
	if (!OidIsValid(type))
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("type \"%s.%s\" does not exist", schema, name)));
	return type;
}

int
tippy_wire_begin_text(void)
{
	int level = NewGUCNestLevel();

	for (int i = 0; i < lengthof(text_settings); i++)
		tippy_wire_apply_setting(text_settings[i].name, text_settings[i].value);
	return level;
}

void
tippy_wire_end_text(int level)
{
	AtEOXact_GUC(true, level);
}

void
tippy_wire_apply_setting(const char *name, const char *value)
{
	const char *current = GetConfigOption(name, true, false);

	if (current == NULL || strcmp(current, value) != 0)
		(void) set_config_option(name, value, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, ERROR, false);
}

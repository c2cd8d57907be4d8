/*
 * wire.h
 *	  Names and column values in a form that means the same on every node.
 *
 * Nothing here depends on the client's encoding, on settings or on local
 * OIDs.  Integers go through pq_sendint32() and its kin.
 */
#ifndef TIPPY_WIRE_H
#define TIPPY_WIRE_H

#include "fmgr.h"
#include "lib/stringinfo.h"

/* How values of one type travel; fill it once and use it for many values. */
typedef struct TippyWireType
{
	Oid type;
	int32 typmod;
	int16 length;
	bool byval;
	bool as_text;
	bool uses_settings;
	Oid ioparam;
	FmgrInfo output;
	FmgrInfo input;
} TippyWireType;

extern void tippy_wire_type(TippyWireType *wire, Oid type, int32 typmod);
extern void tippy_wire_put_value(StringInfo out, TippyWireType *wire, Datum value, bool isnull);

/* The result is allocated in the current context; it does not point into "in". */
extern Datum tippy_wire_get_value(StringInfo in, TippyWireType *wire, bool *isnull);

extern void tippy_wire_put_string(StringInfo out, const char *string);

/* The result points into "in". */
extern const char *tippy_wire_get_string(StringInfo in);

/* A relation by schema and name.  Reading locks it, or raises if it is missing. */
extern void tippy_wire_put_relation(StringInfo out, Oid relid);
extern Oid tippy_wire_get_relation(StringInfo in, int lockmode);

extern void tippy_wire_put_type(StringInfo out, Oid type);
extern Oid tippy_wire_get_type(StringInfo in);

/* Are this built-in type's values OIDs that read and print as names? */
extern bool tippy_wire_names_object(Oid type);

/*
 * Switch to the settings under which text is written for, and read from,
 * another node.  Pass the result to tippy_wire_end_text(); an abort also
 * undoes the switch.
 */
extern int tippy_wire_begin_text(void);
extern void tippy_wire_end_text(int level);

/* Take on a setting until the current GUC nesting level ends. */
extern void tippy_wire_apply_setting(const char *name, const char *value);

#endif /* TIPPY_WIRE_H */

/*
 * bson.c
 *	  Read and write BSON, as bsonspec.org describes it.
 *
 * A driver has a fast codec for BSON, so it needs to know nothing of how values
 * are spelled in jsonb, and the server parses no JSON.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#include "doc/number.h"

/* A guess, for the room that a container's items need. */
#define USUAL_ITEM_SIZE 12
#define MOST_ITEMS_GUESSED 4096

typedef struct Reader
{
	const char *at;
	const char *end;
} Reader;

static DocValue read_container(Reader *reader, bool is_array, int depth);
static void write_container(StringInfo out, DocValue container, int limit);

static _Noreturn void
malformed(const char *problem)
{
	doc_error_as(ERRCODE_INVALID_BINARY_REPRESENTATION, DOC_INVALID_BSON, "invalid BSON: %s", problem);
}

static inline DocText
read_bytes(Reader *reader, int64 length)
{
	DocText bytes = {reader->at, (int) length};

	if (length < 0 || length > reader->end - reader->at)
		malformed("a length is wrong");
	reader->at += length;
	return bytes;
}

static inline uint64
read_bits(Reader *reader, int length)
{
	const uint8 *bytes = (const uint8 *) read_bytes(reader, length).data;
	uint64 bits = 0;

	for (int i = 0; i < length; i++)
		bits |= (uint64) bytes[i] << (BITS_PER_BYTE * i);
	return bits;
}

static inline int32
read_int32(Reader *reader)
{
	return (int32) read_bits(reader, sizeof(int32));
}

/* NUL characters pass, though PostgreSQL's check stops at each. */
static void
check_utf8(DocText text)
{
	for (int at = 0; at < text.length; at++)
	{
		at += pg_encoding_verifymbstr(PG_UTF8, text.data + at, text.length - at);
		if (at < text.length && text.data[at] != '\0')
			malformed("a string is not UTF-8");
	}
}

static inline DocText
read_name(Reader *reader)
{
	const char *at = reader->at;
	DocText name;
	char bits = 0;

	while (at < reader->end && *at != '\0')
		bits |= *at++;
	name = read_bytes(reader, at - reader->at);
	(void) read_bytes(reader, 1);
	if (IS_HIGHBIT_SET(bits))
		check_utf8(name);
	return name;
}

static DocText
read_string(Reader *reader)
{
	DocText text = read_bytes(reader, (int64) read_int32(reader) - 1);

	if (read_bits(reader, 1) != 0)
		malformed("a string has no end");
	check_utf8(text);
	return text;
}

static DocValue
read_value(Reader *reader, int type, int depth)
{
	DocTyped typed;
	uint64 bits;

	typed.type = type;
	switch (type)
	{
		case DOC_OBJECT:
		case DOC_ARRAY:
			return read_container(reader, type == DOC_ARRAY, depth + 1);
		case DOC_INT:
			return doc_of_integer(read_int32(reader));
		case DOC_STRING:
			return doc_of_text(read_string(reader));
		case DOC_NULL:
		case DOC_MIN_KEY:
		case DOC_MAX_KEY:
			break;
		case DOC_BOOL:
			typed.integer = (int64) read_bits(reader, 1);
			break;
		case DOC_LONG:
		case DOC_DATE:
		case DOC_TIMESTAMP:
			typed.integer = (int64) read_bits(reader, sizeof(int64));
			break;
		case DOC_DOUBLE:
			bits = read_bits(reader, sizeof(bits));
			memcpy(&typed.real, &bits, sizeof(bits));
			break;
		case DOC_DECIMAL:
			bits = read_bits(reader, sizeof(bits));
			typed.decimal = doc_decimal_of_bits(bits, read_bits(reader, sizeof(bits)));
			break;
		case DOC_CODE:
			typed.text = read_string(reader);
			break;
		case DOC_OID:
			typed.text = read_bytes(reader, DOC_OID_LENGTH);
			break;
		case DOC_BINARY:
			bits = read_bits(reader, sizeof(int32));
			typed.subtype = read_bits(reader, 1);
			typed.text = read_bytes(reader, (int64) bits);
			break;
		case DOC_REGEX:
			typed.text = read_name(reader);
			typed.options = read_name(reader);
			break;
		default:
			if (type == DOC_MISSING || doc_type_name(type) == NULL)
				malformed("a type is unknown");
			doc_error_as(ERRCODE_FEATURE_NOT_SUPPORTED, DOC_BAD_VALUE, "BSON's deprecated type %s is not supported",
						 doc_type_name(type));
	}
	return doc_encode(&typed);
}

static DocValue
read_container(Reader *outer, bool is_array, int depth)
{
	DocText items = read_bytes(outer, (int64) read_int32(outer) - (int64) sizeof(int32) - 1);
	Reader reader = {items.data, items.data + items.length};
	DocList *list = doc_new_list(is_array, Min(items.length / USUAL_ITEM_SIZE, MOST_ITEMS_GUESSED));

	if (depth > DOC_MAX_REQUEST_DEPTH)
		doc_too_deep();
	if (read_bits(outer, 1) != 0)
		malformed("a document has no end");

	while (reader.at < reader.end)
	{
		int type = (int) read_bits(&reader, 1);
		DocText name = read_name(&reader);

		CHECK_FOR_INTERRUPTS();
		if (is_array)
			name.length = 0;
		doc_append(list, doc_is_operator(name) ? doc_escape(name) : name, read_value(&reader, type, depth));
	}
	if (!is_array)
		doc_sort_fields(list);
	return doc_of_list(list);
}

/* The result points into the bytes. */
DocValue
doc_read_bson(DocText bson)
{
	Reader reader = {bson.data, bson.data + bson.length};
	DocValue document;

	if (bson.length > DOC_MAX_REQUEST_SIZE)
		doc_too_large();
	document = read_container(&reader, false, 1);
	if (reader.at != reader.end)
		malformed("bytes follow the document");
	return document;
}

static inline void
store_bits(char *place, uint64 bits, int length)
{
	for (int i = 0; i < length; i++)
		place[i] = (char) (bits >> (BITS_PER_BYTE * i));
}

static inline void
write_bits(StringInfo out, uint64 bits, int length)
{
	if (out->len + length >= out->maxlen)
		enlargeStringInfo(out, length);
	store_bits(out->data + out->len, bits, length);
	out->len += length;
}

static void
write_name(StringInfo out, DocText name)
{
	appendBinaryStringInfo(out, name.data, name.length);
	write_bits(out, 0, 1);
}

static void
write_item(StringInfo out, DocText name, DocValue value, int limit)
{
	DocTyped typed = doc_decode(value);
	uint64 bits[2];

	write_bits(out, typed.type, 1);
	write_name(out, name);
	switch (typed.type)
	{
		case DOC_MISSING:
		case DOC_NULL:
		case DOC_MIN_KEY:
		case DOC_MAX_KEY:
			break;
		case DOC_OBJECT:
		case DOC_ARRAY:
			write_container(out, value, limit);
			break;
		case DOC_BOOL:
			write_bits(out, typed.integer, 1);
			break;
		case DOC_INT:
			write_bits(out, typed.integer, sizeof(int32));
			break;
		case DOC_LONG:
		case DOC_DATE:
		case DOC_TIMESTAMP:
			write_bits(out, typed.integer, sizeof(int64));
			break;
		case DOC_DOUBLE:
			memcpy(&bits[0], &typed.real, sizeof(uint64));
			write_bits(out, bits[0], sizeof(uint64));
			break;
		case DOC_DECIMAL:
			doc_decimal_to_bits(&typed.decimal, &bits[0], &bits[1]);
			write_bits(out, bits[0], sizeof(uint64));
			write_bits(out, bits[1], sizeof(uint64));
			break;
		case DOC_STRING:
		case DOC_CODE:
			write_bits(out, typed.text.length + 1, sizeof(int32));
			write_name(out, typed.text);
			break;
		case DOC_BINARY:
			write_bits(out, typed.text.length, sizeof(int32));
			write_bits(out, typed.subtype, 1);
			appendBinaryStringInfo(out, typed.text.data, typed.text.length);
			break;
		case DOC_OID:
			appendBinaryStringInfo(out, typed.text.data, typed.text.length);
			break;
		case DOC_REGEX:
			write_name(out, typed.text);
			write_name(out, typed.options);
			break;
	}

	/* At least a terminator is still to come. */
	if (out->len >= limit)
		doc_too_large();
}

/* As in MongoDB, _id comes first.  So do a DBRef's $ref and $id, which its readers insist on. */
static void
write_container(StringInfo out, DocValue container, int limit)
{
	static const char *const first[] = {"_id", "$ref", "$id"};
	bool is_array = doc_is_array(container);
	int start = out->len;
	int hoisted = 0;

	check_stack_depth();
	write_bits(out, 0, sizeof(int32));
	for (int i = 0; i < lengthof(first); i++)
	{
		DocValue value = doc_field(container, doc_text(first[i]));

		if (doc_exists(value))
		{
			write_item(out, doc_text(first[i]), value, limit);
			hoisted++;
		}
	}

	for (DocIterator it = doc_iterate(container); doc_next(&it);)
	{
		char index[MAXINT8LEN];

		if (is_array)
			write_item(out, (DocText){index, pg_ltoa(it.index, index)}, it.value, limit);
		else if (hoisted > 0 &&
				 (doc_text_is(it.name, first[0]) || doc_text_is(it.name, first[1]) || doc_text_is(it.name, first[2])))
			hoisted--;
		else
			write_item(out, doc_unescape(it.name), it.value, limit);
	}
	write_bits(out, 0, 1);
	store_bits(out->data + start, out->len - start, sizeof(int32));
}

/* It is an error to write more bytes than the limit. */
void
doc_write_bson(StringInfo out, DocValue document, int limit)
{
	write_container(out, document, out->len + limit);
}

/*
 * value.h
 *	  MongoDB's values, held in jsonb.
 *
 * A DocValue is a jsonb value that is read where it lies, or an object or array
 * that is being built.  A DocTyped is what it means: scalar.c says how BSON's
 * types are spelled.  Everything is allocated in the current memory context, and
 * is left for that context's reset.
 */
#ifndef TIPPY_DOC_VALUE_H
#define TIPPY_DOC_VALUE_H

#include "lib/stringinfo.h"
#include "utils/jsonb.h"

#include "common/compat.h"
#include "doc/error.h"

#pragma GCC visibility push(hidden)

/* A document's size as BSON, and its levels of objects and arrays, itself included. */
#define DOC_MAX_SIZE (32 * 1024 * 1024)
#define DOC_MAX_DEPTH 200

/* A filter or an update may wrap a whole document. */
#define DOC_MAX_REQUEST_SIZE (DOC_MAX_SIZE + 1024 * 1024)
#define DOC_MAX_REQUEST_DEPTH (DOC_MAX_DEPTH + 20)

/* No document within those limits takes so much as jsonb. */
#define DOC_MAX_PACKED_SIZE JENTRY_OFFLENMASK

#define DOC_OID_LENGTH 12
#define DOC_DECIMAL_DIGITS 34

/* Bytes, with no terminator. */
typedef struct DocText
{
	const char *data;
	int length;
} DocText;

#define DOC_TEXT(literal) ((DocText){literal, sizeof(literal) - 1})

typedef enum DocForm
{
	DOC_FORM_MISSING,
	DOC_FORM_NULL,
	DOC_FORM_FALSE,
	DOC_FORM_TRUE,
	DOC_FORM_STRING,
	DOC_FORM_NUMERIC,
	DOC_FORM_PACKED, /* a JsonbContainer */
	DOC_FORM_LIST	 /* a DocList */
} DocForm;

typedef struct DocValue
{
	DocForm form;
	uint32 length;
	const void *data;
} DocValue;

#define DOC_MISSING_VALUE ((DocValue){.form = DOC_FORM_MISSING})
#define DOC_NULL_VALUE ((DocValue){.form = DOC_FORM_NULL})
#define DOC_ID DOC_TEXT("_id")

typedef struct DocField
{
	DocText name; /* as stored, so escaped; unused in an array */
	DocValue value;
} DocField;

/* An array, or an object with its fields in jsonb's order. */
typedef struct DocList
{
	bool is_array;
	int count;
	int room;
	DocField *items;
} DocList;

typedef struct DocIterator
{
	DocValue container;
	int count;
	uint32 name_offset;
	uint32 value_offset;

	/* The current item. */
	int index;
	DocText name;
	DocValue value;
} DocIterator;

/* BSON's numbers for its types. */
typedef enum DocType
{
	DOC_MISSING = 0,
	DOC_DOUBLE = 1,
	DOC_STRING = 2,
	DOC_OBJECT = 3,
	DOC_ARRAY = 4,
	DOC_BINARY = 5,
	DOC_OID = 7,
	DOC_BOOL = 8,
	DOC_DATE = 9,
	DOC_NULL = 10,
	DOC_REGEX = 11,
	DOC_CODE = 13,
	DOC_INT = 16,
	DOC_TIMESTAMP = 17,
	DOC_LONG = 18,
	DOC_DECIMAL = 19,
	DOC_MAX_KEY = 127,
	DOC_MIN_KEY = 255
} DocType;

typedef enum DocDecimalKind
{
	DOC_FINITE,
	DOC_INFINITE,
	DOC_NAN,
	DOC_SIGNALING_NAN
} DocDecimalKind;

/* The digits, which have no leading zero unless they are "0", times ten to the exponent. */
typedef struct DocDecimal
{
	DocDecimalKind kind;
	int exponent;
	bool negative;
	char digits[DOC_DECIMAL_DIGITS + 1];
} DocDecimal;

typedef struct DocTyped
{
	DocType type;
	DocValue value; /* what was decoded; doc_encode() reads it only for an object or array */
	union
	{
		int64 integer; /* also a boolean, a date's milliseconds, and a timestamp's bits */
		double real;
		DocDecimal decimal;
		struct
		{
			DocText text; /* of a string, code, binary data, an ObjectId or a pattern */
			DocText options;
			uint8 subtype;
		};
	};
} DocTyped;

static inline bool
doc_text_equal(DocText a, DocText b)
{
	return a.length == b.length && memcmp(a.data, b.data, a.length) == 0;
}

static inline DocText
doc_text(const char *string)
{
	return (DocText){string, (int) strlen(string)};
}

static inline bool
doc_text_is(DocText text, const char *string)
{
	return doc_text_equal(text, doc_text(string));
}

static inline bool
doc_is_operator(DocText name)
{
	return name.length > 0 && name.data[0] == '$';
}

static inline bool
doc_is_reference_field(DocText name)
{
	return doc_text_is(name, "$ref") || doc_text_is(name, "$id") || doc_text_is(name, "$db");
}

static inline bool
doc_exists(DocValue value)
{
	return value.form != DOC_FORM_MISSING;
}

/* Missing, or null. */
static inline bool
doc_is_nothing(DocValue value)
{
	return !doc_exists(value) || value.form == DOC_FORM_NULL;
}

static inline bool
doc_is_container(DocValue value)
{
	return value.form == DOC_FORM_PACKED || value.form == DOC_FORM_LIST;
}

static inline bool
doc_is_array(DocValue value)
{
	if (value.form == DOC_FORM_LIST)
		return ((const DocList *) value.data)->is_array;
	return value.form == DOC_FORM_PACKED && JsonContainerIsArray((const JsonbContainer *) value.data);
}

static inline DocValue
doc_of_list(DocList *list)
{
	return (DocValue){.form = DOC_FORM_LIST, .data = list};
}

static inline DocValue
doc_of_bool(bool truth)
{
	return (DocValue){.form = truth ? DOC_FORM_TRUE : DOC_FORM_FALSE};
}

/* value.c: containers.  A field or element that is not there is DOC_MISSING_VALUE. */
extern DocValue doc_of_jsonb(const Jsonb *jsonb);
extern int doc_count(DocValue container);
extern DocIterator doc_iterate(DocValue container);
extern bool doc_next(DocIterator *iterator);
extern DocValue doc_field(DocValue container, DocText name);
extern DocValue doc_element(DocValue array, int64 index);

extern DocList *doc_new_list(bool is_array, int room);
extern DocValue doc_new_object(DocText name, DocValue value);
extern DocValue doc_new_array(DocValue element);
extern void doc_append(DocList *list, DocText name, DocValue value);
extern void doc_push(DocList *array, DocValue value);
extern void doc_sort_fields(DocList *object);

/* A copy of the container's top level, which may be changed. */
extern DocList *doc_copy(DocValue container);

/* At most so many elements from a position on, which counts from the end if it is negative. */
extern DocValue doc_slice(DocValue array, int64 skip, int64 limit);

/* The place of a field's value, made if need be, and good until the object next changes. */
extern DocValue *doc_place(DocList *object, DocText name);

/* Set a field, or remove it if the value is missing. */
extern void doc_put(DocList *object, DocText name, DocValue value);

/* For a message: a string, cut short if it is long. */
extern char *doc_show(DocText text);

/* pack.c */
extern Jsonb *doc_pack(DocValue value);
extern void doc_check_depth(const Jsonb *jsonb, int depth);
extern void doc_check_limits(const Jsonb *jsonb, int size, int depth);
extern _Noreturn void doc_too_large(void);
extern _Noreturn void doc_too_deep(void);

/* scalar.c */
extern DocTyped doc_decode(DocValue value);
extern DocValue doc_encode(const DocTyped *typed);
extern DocValue doc_of_text(DocText text);
extern bool doc_is_object(DocValue value);
extern void doc_check_object(DocValue document);
extern bool doc_is_true(DocValue value);
extern const char *doc_type_name(int type);
extern const char *doc_type_of(DocValue value);
extern DocText doc_escape(DocText name);
extern DocText doc_unescape(DocText name);
extern void doc_split_date(int64 milliseconds, int *year, int *month, int *day);

/* order.c */
extern int doc_rank(DocType type);
extern int doc_compare(const DocTyped *a, const DocTyped *b);
extern int doc_compare_values(DocValue a, DocValue b);
extern bool doc_identical(DocValue a, DocValue b);
extern void doc_append_key(StringInfo key, const DocTyped *typed);

/* set.c: distinct values, in order. */
typedef struct DocSet
{
	int count;
	int room;
	DocTyped *members;
} DocSet;

extern DocSet doc_set_of(DocValue array);

/* A member's position, or -1. */
extern int doc_set_find(const DocSet *set, const DocTyped *typed);
extern void doc_set_add(DocSet *set, const DocTyped *typed);

/* bson.c */
extern DocValue doc_read_bson(DocText bson);
extern void doc_write_bson(StringInfo out, DocValue document, int limit);

#pragma GCC visibility pop

#endif /* TIPPY_DOC_VALUE_H */

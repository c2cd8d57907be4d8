/*
 * scalar.c
 *	  How BSON's types are spelled in jsonb.
 *
 * JSON's own values stand for themselves; number.c says which type a number has.
 * Any other value is an object with one field, its tag, as in Extended JSON:
 *
 *		{"$numberLong": "5"}				only if it would be taken for an int
 *		{"$numberDouble": "NaN"}			also Infinity, -Infinity and -0.0
 *		{"$numberDecimal": "1.50"}
 *		{"$oid": hex}
 *		{"$date": "2020-01-02T03:04:05.678Z"}	milliseconds, outside the years 1 to 9999
 *		{"$binary": {"base64": text, "subType": hex}}
 *		{"$regularExpression": {"pattern": text, "options": text}}
 *		{"$timestamp": {"t": seconds, "i": increment}}
 *		{"$minKey": 1}, {"$maxKey": 1}, {"$code": text}
 *		{"$string": [text, ...]}			the parts between its NUL characters
 *
 * Extended JSON's canonical numbers and dates are read too.  An object that only
 * resembles one of these is an ordinary object.  A field that is really named
 * like a tag, with any number of dollar signs, is stored with one more.
 */
#include "postgres.h"

#include <math.h>

#include "common/base64.h"
#include "common/shortest_dec.h"
#include "utils/builtins.h"
#include "utils/datetime.h"

#include "doc/number.h"

#define MILLISECONDS_PER_DAY (SECS_PER_DAY * INT64CONST(1000))
#define START_OF_YEAR_1 INT64CONST(-62135596800000)
#define START_OF_YEAR_10000 INT64CONST(253402300800000)
#define DAYS_IN_400_YEARS 146097

/* Fills in what the tag's content means; false if it is malformed. */
typedef bool (*TagReader)(DocValue content, DocTyped *typed);

typedef struct Tag
{
	const char *name;
	DocType type;
	TagReader read;
} Tag;

static bool
read_text(DocValue content, DocText *text)
{
	*text = (DocText){content.data, (int) content.length};
	return content.form == DOC_FORM_STRING;
}

static bool
read_integer(DocValue content, int64 least, int64 most, int64 *integer)
{
	return content.form == DOC_FORM_NUMERIC && doc_whole_number(content, integer) && *integer >= least &&
		   *integer <= most;
}

static bool
read_hex(DocValue content, int bytes, char *result)
{
	DocText text;

	if (!read_text(content, &text) || text.length != 2 * bytes)
		return false;
	for (int i = 0; i < text.length; i++)
		if (!isxdigit((unsigned char) text.data[i]))
			return false;
	(void) hex_decode(text.data, text.length, result);
	return true;
}

static bool
read_long(DocValue content, DocTyped *typed)
{
	DocText text;
	char *end;

	if (!read_text(content, &text) || text.length == 0)
		return false;
	errno = 0;
	typed->integer = strtoi64(pnstrdup(text.data, text.length), &end, 10);
	return errno == 0 && *end == '\0' && (typed->type != DOC_INT || typed->integer == (int32) typed->integer);
}

static bool
read_double(DocValue content, DocTyped *typed)
{
	DocText text;
	char *end;

	if (!read_text(content, &text) || text.length == 0)
		return false;
	typed->real = strtod(pnstrdup(text.data, text.length), &end);
	return *end == '\0';
}

static bool
read_decimal(DocValue content, DocTyped *typed)
{
	DocText text;

	return read_text(content, &text) && doc_decimal_parse(text, &typed->decimal);
}

static bool
read_oid(DocValue content, DocTyped *typed)
{
	char *bytes = palloc(DOC_OID_LENGTH);

	typed->text = (DocText){bytes, DOC_OID_LENGTH};
	return read_hex(content, DOC_OID_LENGTH, bytes);
}

/* In UTC, with or without three digits of milliseconds. */
static bool
read_iso_date(DocText text, int64 *milliseconds)
{
	static const char picture[] = "0000-00-00T00:00:00.000";
	int length = text.length - 1;
	int parts[7] = {0};
	int count = 0;

	if ((length != sizeof(picture) - 1 && length != sizeof(picture) - sizeof(".000")) || text.data[length] != 'Z')
		return false;
	for (int i = 0; i < length; i++)
	{
		if (picture[i] == '0' && text.data[i] >= '0' && text.data[i] <= '9')
			parts[count] = parts[count] * 10 + (text.data[i] - '0');
		else if (picture[i] == text.data[i])
			count++;
		else
			return false;
	}
	if (parts[1] < 1 || parts[1] > MONTHS_PER_YEAR || parts[2] < 1 ||
		parts[2] > day_tab[isleap(parts[0])][parts[1] - 1] || parts[3] >= HOURS_PER_DAY || parts[4] >= MINS_PER_HOUR ||
		parts[5] >= SECS_PER_MINUTE)
		return false;
	*milliseconds = (date2j(parts[0], parts[1], parts[2]) - UNIX_EPOCH_JDATE) * MILLISECONDS_PER_DAY +
					(parts[3] * SECS_PER_HOUR + parts[4] * SECS_PER_MINUTE + parts[5]) * 1000 + parts[6];
	return true;
}

static bool
read_date(DocValue content, DocTyped *typed)
{
	DocText text;

	if (read_text(content, &text))
		return read_iso_date(text, &typed->integer);
	if (doc_count(content) == 1)
		return read_long(doc_field(content, DOC_TEXT("$numberLong")), typed);
	return read_integer(content, PG_INT64_MIN, PG_INT64_MAX, &typed->integer);
}

static bool
read_binary(DocValue content, DocTyped *typed)
{
	DocText text;
	void *bytes;
	int room;

	if (doc_count(content) != 2 || !read_text(doc_field(content, DOC_TEXT("base64")), &text) ||
		!read_hex(doc_field(content, DOC_TEXT("subType")), 1, (char *) &typed->subtype))
		return false;
	room = pg_b64_dec_len(text.length);
	bytes = palloc(room);
	typed->text = (DocText){bytes, pg_b64_decode(text.data, text.length, bytes, room)};
	return typed->text.length >= 0;
}

static bool
read_regex(DocValue content, DocTyped *typed)
{
	return doc_count(content) == 2 && read_text(doc_field(content, DOC_TEXT("pattern")), &typed->text) &&
		   read_text(doc_field(content, DOC_TEXT("options")), &typed->options);
}

static bool
read_timestamp(DocValue content, DocTyped *typed)
{
	int64 seconds;
	int64 increment;

	if (doc_count(content) != 2 || !read_integer(doc_field(content, DOC_TEXT("t")), 0, PG_UINT32_MAX, &seconds) ||
		!read_integer(doc_field(content, DOC_TEXT("i")), 0, PG_UINT32_MAX, &increment))
		return false;
	typed->integer = (int64) ((uint64) seconds << 32 | increment);
	return true;
}

static bool
read_extreme(DocValue content, DocTyped *typed)
{
	return read_integer(content, 1, 1, &typed->integer);
}

static bool
read_parts(DocValue content, DocTyped *typed)
{
	StringInfoData joined;

	if (!doc_is_array(content))
		return false;
	initStringInfo(&joined);
	for (DocIterator it = doc_iterate(content); doc_next(&it);)
	{
		if (it.value.form != DOC_FORM_STRING)
			return false;
		if (it.index > 0)
			appendStringInfoChar(&joined, '\0');
		appendBinaryStringInfo(&joined, it.value.data, (int) it.value.length);
	}
	typed->text = (DocText){joined.data, joined.len};
	return true;
}

static bool
read_code(DocValue content, DocTyped *typed)
{
	return read_text(content, &typed->text) || (doc_count(content) > 1 && read_parts(content, typed));
}

static const Tag tags[] = {
	{"$oid", DOC_OID, read_oid},
	{"$date", DOC_DATE, read_date},
	{"$numberLong", DOC_LONG, read_long},
	{"$numberInt", DOC_INT, read_long},
	{"$numberDouble", DOC_DOUBLE, read_double},
	{"$numberDecimal", DOC_DECIMAL, read_decimal},
	{"$binary", DOC_BINARY, read_binary},
	{"$regularExpression", DOC_REGEX, read_regex},
	{"$timestamp", DOC_TIMESTAMP, read_timestamp},
	{"$minKey", DOC_MIN_KEY, read_extreme},
	{"$maxKey", DOC_MAX_KEY, read_extreme},
	{"$code", DOC_CODE, read_code},
	{"$string", DOC_STRING, read_parts},
};

static const Tag *
find_tag(DocText name)
{
	for (int i = 0; doc_is_operator(name) && i < lengthof(tags); i++)
		if (doc_text_is(name, tags[i].name))
			return &tags[i];
	return NULL;
}

static bool
is_like_tag(DocText name)
{
	while (name.length > 1 && name.data[0] == '$' && name.data[1] == '$')
		name = (DocText){name.data + 1, name.length - 1};
	return find_tag(name) != NULL;
}

DocText
doc_escape(DocText name)
{
	return doc_is_operator(name) && is_like_tag(name) ? doc_text(psprintf("$%.*s", name.length, name.data)) : name;
}

DocText
doc_unescape(DocText name)
{
	return doc_is_operator(name) && is_like_tag(name) && name.data[1] == '$' ?
			   (DocText){name.data + 1, name.length - 1} :
			   name;
}

static DocTyped
decode_object(DocValue object)
{
	DocIterator it = doc_iterate(object);
	const Tag *tag;

	if (it.count == 1 && doc_next(&it) && (tag = find_tag(it.name)) != NULL)
	{
		DocTyped typed = {.type = tag->type, .value = object};

		if (tag->read(it.value, &typed))
			return typed;
	}
	return (DocTyped){.type = DOC_OBJECT, .value = object};
}

DocTyped
doc_decode(DocValue value)
{
	DocTyped typed = {.type = DOC_MISSING};

	switch (value.form)
	{
		case DOC_FORM_MISSING:
			break;
		case DOC_FORM_NULL:
			typed.type = DOC_NULL;
			break;
		case DOC_FORM_FALSE:
		case DOC_FORM_TRUE:
			typed.type = DOC_BOOL;
			typed.integer = value.form == DOC_FORM_TRUE;
			break;
		case DOC_FORM_STRING:
			typed.type = DOC_STRING;
			(void) read_text(value, &typed.text);
			break;
		case DOC_FORM_NUMERIC:
			typed = doc_read_numeric(value);
			break;
		case DOC_FORM_PACKED:
		case DOC_FORM_LIST:
			if (!doc_is_array(value))
				return decode_object(value);
			typed.type = DOC_ARRAY;
			break;
	}
	typed.value = value;
	return typed;
}

bool
doc_is_object(DocValue value)
{
	return doc_is_container(value) && !doc_is_array(value) &&
		   (doc_count(value) != 1 || decode_object(value).type == DOC_OBJECT);
}

void
doc_check_object(DocValue document)
{
	if (!doc_is_object(document))
		doc_error(DOC_TYPE_MISMATCH, "a document must be an object, not of type %s", doc_type_of(document));
}

/* All is true but false, null, zero and what is missing. */
bool
doc_is_true(DocValue value)
{
	DocTyped typed = doc_decode(value);

	if (doc_is_number(&typed))
		return !doc_is_zero(&typed);
	return !doc_is_nothing(value) && value.form != DOC_FORM_FALSE;
}

static DocValue
plain_string(DocText text)
{
	return (DocValue){DOC_FORM_STRING, text.length, text.data};
}

static DocValue
tagged_string(const char *tag, const char *content)
{
	return doc_new_object(doc_text(tag), plain_string(doc_text(content)));
}

static DocValue
tagged_pair(const char *tag, const char *first_name, DocValue first, const char *second_name, DocValue second)
{
	DocList *pair = doc_new_list(false, 2);

	doc_put(pair, doc_text(first_name), first);
	doc_put(pair, doc_text(second_name), second);
	return doc_new_object(doc_text(tag), doc_of_list(pair));
}

/* A string, or if it has a NUL, an array of its parts. */
static DocValue
split_text(DocText text)
{
	const char *end = text.data + text.length;
	const char *nul = memchr(text.data, '\0', text.length);
	const char *at = text.data;
	DocList *parts;

	if (nul == NULL)
		return plain_string(text);
	for (parts = doc_new_list(true, 2); nul != NULL; at = nul + 1, nul = memchr(at, '\0', end - at))
		doc_push(parts, plain_string((DocText){at, (int) (nul - at)}));
	doc_push(parts, plain_string((DocText){at, (int) (end - at)}));
	return doc_of_list(parts);
}

DocValue
doc_of_text(DocText text)
{
	DocValue value = split_text(text);

	return value.form == DOC_FORM_STRING ? value : doc_new_object(DOC_TEXT("$string"), value);
}

void
doc_split_date(int64 milliseconds, int *year, int *month, int *day)
{
	int64 days = milliseconds / MILLISECONDS_PER_DAY - (milliseconds % MILLISECONDS_PER_DAY < 0);

	/* The calendar repeats, and j2date() does not reach as far as a date can. */
	j2date((int) (days % DAYS_IN_400_YEARS) + UNIX_EPOCH_JDATE, year, month, day);
	*year += (int) (days / DAYS_IN_400_YEARS) * 400;
}

static DocValue
encode_date(int64 milliseconds)
{
	int time;
	int year;
	int month;
	int day;

	if (milliseconds < START_OF_YEAR_1 || milliseconds >= START_OF_YEAR_10000)
		return doc_new_object(DOC_TEXT("$date"), doc_of_integer(milliseconds));
	doc_split_date(milliseconds, &year, &month, &day);
	time = (int) ((milliseconds - START_OF_YEAR_1) % MILLISECONDS_PER_DAY);
	return tagged_string("$date", psprintf("%04d-%02d-%02dT%02d:%02d:%02d.%03dZ", year, month, day,
										   time / 1000 / SECS_PER_HOUR, time / 1000 / SECS_PER_MINUTE % MINS_PER_HOUR,
										   time / 1000 % SECS_PER_MINUTE, time % 1000));
}

static DocValue
encode_hex(const char *bytes, int length)
{
	char *hex = palloc(2 * length);

	return plain_string((DocText){hex, (int) hex_encode(bytes, length, hex)});
}

static DocValue
encode_binary(const DocTyped *binary)
{
	int room = pg_b64_enc_len(binary->text.length);
	char *text = palloc(room);
	int length = pg_b64_encode((const void *) binary->text.data, binary->text.length, text, room);

	return tagged_pair("$binary", "base64", plain_string((DocText){text, length}), "subType",
					   encode_hex((const char *) &binary->subtype, 1));
}

static DocValue
encode_double(double real)
{
	if (real == 0 && signbit(real))
		return tagged_string("$numberDouble", "-0.0");
	return isfinite(real) ? doc_numeric_of_double(real) :
							tagged_string("$numberDouble", double_to_shortest_decimal(real));
}

DocValue
doc_encode(const DocTyped *typed)
{
	switch (typed->type)
	{
		case DOC_MISSING:
			return DOC_MISSING_VALUE;
		case DOC_NULL:
			return DOC_NULL_VALUE;
		case DOC_BOOL:
			return doc_of_bool(typed->integer != 0);
		case DOC_OBJECT:
		case DOC_ARRAY:
			return typed->value;
		case DOC_STRING:
			return doc_of_text(typed->text);
		case DOC_INT:
			return doc_of_integer(typed->integer);
		case DOC_LONG:
			return typed->integer != (int32) typed->integer ?
					   doc_of_integer(typed->integer) :
					   tagged_string("$numberLong", psprintf("%d", (int32) typed->integer));
		case DOC_DOUBLE:
			return encode_double(typed->real);
		case DOC_DECIMAL:
			return tagged_string("$numberDecimal", doc_decimal_print(&typed->decimal));
		case DOC_OID:
			return doc_new_object(DOC_TEXT("$oid"), encode_hex(typed->text.data, DOC_OID_LENGTH));
		case DOC_DATE:
			return encode_date(typed->integer);
		case DOC_BINARY:
			return encode_binary(typed);
		case DOC_REGEX:
			return tagged_pair("$regularExpression", "pattern", plain_string(typed->text), "options",
							   plain_string(typed->options));
		case DOC_TIMESTAMP:
			return tagged_pair("$timestamp", "t", doc_of_integer((int64) ((uint64) typed->integer >> 32)), "i",
							   doc_of_integer((uint32) typed->integer));
		case DOC_CODE:
			return doc_new_object(DOC_TEXT("$code"), split_text(typed->text));
		case DOC_MIN_KEY:
			return doc_new_object(DOC_TEXT("$minKey"), doc_of_integer(1));
		case DOC_MAX_KEY:
			return doc_new_object(DOC_TEXT("$maxKey"), doc_of_integer(1));
	}
	pg_unreachable();
}

/* MongoDB's name for a type, deprecated ones included; NULL if there is none. */
const char *
doc_type_name(int type)
{
	static const char *const names[] = {
		"missing", "double",	"string", "object", "array",	 "binData",	   "undefined", "objectId",
		"bool",	   "date",		"null",	  "regex",	"dbPointer", "javascript", "symbol",	"javascriptWithScope",
		"int",	   "timestamp", "long",	  "decimal"};

	if (type == DOC_MIN_KEY || type == DOC_MAX_KEY)
		return type == DOC_MIN_KEY ? "minKey" : "maxKey";
	return type >= 0 && type < lengthof(names) ? names[type] : NULL;
}

const char *
doc_type_of(DocValue value)
{
	return doc_type_name(doc_decode(value).type);
}

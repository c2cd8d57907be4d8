/*
 * error.h
 *	  Errors that carry MongoDB's code, in their detail, for a driver to raise.
 */
#ifndef TIPPY_DOC_ERROR_H
#define TIPPY_DOC_ERROR_H

/* The codes that MongoDB has names for.  It identifies other errors by a number alone. */
#define DOC_BAD_VALUE 2
#define DOC_FAILED_TO_PARSE 9
#define DOC_TYPE_MISMATCH 14
#define DOC_OVERFLOW 15
#define DOC_INVALID_BSON 22
#define DOC_PATH_NOT_VIABLE 28
#define DOC_CANNOT_BACKFILL_ARRAY 34
#define DOC_CONFLICTING_UPDATE_OPERATORS 40
#define DOC_DOLLAR_PREFIXED_FIELD_NAME 52
#define DOC_INVALID_ID_FIELD 53
#define DOC_NOT_SINGLE_VALUE_FIELD 54
#define DOC_EMPTY_FIELD_NAME 56
#define DOC_IMMUTABLE_FIELD 66
#define DOC_COMMAND_NOT_SUPPORTED 115
#define DOC_INVALID_PIPELINE_OPERATOR 168
#define DOC_CANNOT_INDEX_PARALLEL_ARRAYS 171
#define DOC_OBJECT_TOO_LARGE 10334

#define doc_error_as(sqlstate, code, ...) \
	ereport(ERROR, (errcode(sqlstate), errmsg(__VA_ARGS__), errdetail_internal("MongoDB error code %d.", code)))

#define doc_error(code, ...) doc_error_as(ERRCODE_INVALID_PARAMETER_VALUE, code, __VA_ARGS__)

#endif /* TIPPY_DOC_ERROR_H */

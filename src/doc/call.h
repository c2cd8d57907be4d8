/*
 * call.h
 *	  The arguments and results of the SQL functions.
 */
#ifndef TIPPY_DOC_CALL_H
#define TIPPY_DOC_CALL_H

#include "fmgr.h"

#include "doc/path.h"

#pragma GCC visibility push(hidden)

#define DOC_MOST_REQUESTS 3

/* Gets a function's requests: its filter, update or the like.  One that was left out is missing. */
typedef void *(*DocCompiler)(const DocValue *requests);

/* These hold their values to the limits.  A document must also be an object. */
extern DocValue doc_value_argument(FunctionCallInfo fcinfo, int number);
extern DocValue doc_document_argument(FunctionCallInfo fcinfo, int number);
extern DocValue doc_request(Datum jsonb);
extern Datum doc_result(DocValue value);

/* The text or bytea. */
extern DocText doc_bytes_of(Datum varlena);

/* Compile the arguments from "first" on, unless the last call of this expression had the same. */
extern void *doc_compiled(FunctionCallInfo fcinfo, int first, DocCompiler compile);

/* functions.c: the compiler for the arguments after the first, of the function with this name; NULL if none. */
extern DocCompiler doc_compiler_of(const char *function);

#pragma GCC visibility pop

#endif /* TIPPY_DOC_CALL_H */

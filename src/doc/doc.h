/*
 * doc.h
 *	  MongoDB's documents, on jsonb.
 */
#ifndef TIPPY_DOC_H
#define TIPPY_DOC_H

extern void tippy_doc_init(void);

#endif /* TIPPY_DOC_H */

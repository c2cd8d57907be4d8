/*
 * top.h
 *	  The plan node on top of a statement on shared tables.
 */
#ifndef TIPPY_TOP_H
#define TIPPY_TOP_H

extern void tippy_top_init(void);

#endif /* TIPPY_TOP_H */

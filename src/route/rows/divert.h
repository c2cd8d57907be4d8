/*
 * divert.h
 *	  Have the access method's callbacks serve far rows too.
 */
#ifndef TIPPY_DIVERT_H
#define TIPPY_DIVERT_H

extern void tippy_divert_init(void);

#endif /* TIPPY_DIVERT_H */

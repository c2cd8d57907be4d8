/*
 * leaser.h
 *	  The worker that leases sequences' values ahead of need.
 */
#ifndef TIPPY_LEASER_H
#define TIPPY_LEASER_H

extern void tippy_leaser_init(void);

#endif /* TIPPY_LEASER_H */

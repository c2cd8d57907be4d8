/*
 * constraint.h
 *	  Foreign keys and ON CONFLICT across nodes.
 */
#ifndef TIPPY_CONSTRAINT_H
#define TIPPY_CONSTRAINT_H

/* Call last, for these hooks must enclose those of routing and of schema changes. */
extern void tippy_constraint_init(void);

#endif /* TIPPY_CONSTRAINT_H */

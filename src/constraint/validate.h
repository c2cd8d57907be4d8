/*
 * validate.h
 *	  Check new constraints against the rows of all nodes.
 */
#ifndef TIPPY_VALIDATE_H
#define TIPPY_VALIDATE_H

extern void tippy_validate_init(void);

/* Is a foreign key being validated from here? */
extern bool tippy_validating(void);

/* Does this process only repeat schema changes that another node has validated? */
extern bool tippy_repeats_changes(void);

#endif /* TIPPY_VALIDATE_H */

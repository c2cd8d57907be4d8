/*
 * common.pml
 *	  What the models share.
 */
#ifndef WITHOUT
#define WITHOUT 0
#endif
#define fenced(fence) (WITHOUT != fence)

/* Through a variable, so that Spin reports the property by its name. */
#define require(property, condition) property = (condition); assert(property)

/* Sets of followers. */
#define member(id) (1 << (id))
#define has(set, id) (((set) & member(id)) != 0)

/*
 * bypass.h
 *	  Take a statement past the hooks of the layers that it does not concern.
 */
#ifndef TIPPY_BYPASS_H
#define TIPPY_BYPASS_H

/*
 * Of the hooks that are installed between these two calls, the executor's are not
 * called while tippy_is_standalone(), and object_access_hook is never told that a
 * function is executed or a schema is searched.
 */
extern void tippy_bypass_begin(void);
extern void tippy_bypass_end(void);

#endif /* TIPPY_BYPASS_H */

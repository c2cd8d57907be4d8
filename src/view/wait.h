/*
 * wait.h
 *	  Wait for a view to catch up.
 */
#ifndef TIPPY_VIEW_WAIT_H
#define TIPPY_VIEW_WAIT_H

/*
 * Return once the view has all that was committed on any node before the call, or raise.
 * With a timeout of 0 it waits only to find out whether the view has that already.
 */
extern void tippy_view_wait(Oid view, int64 timeout_ms);

#endif /* TIPPY_VIEW_WAIT_H */

/*
 * placement.h
 *	  Tell the access method which rows are this node's.
 */
#ifndef TIPPY_ROUTE_PLACEMENT_H
#define TIPPY_ROUTE_PLACEMENT_H

extern void tippy_placement_init(void);

#endif /* TIPPY_ROUTE_PLACEMENT_H */

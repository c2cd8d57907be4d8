/*
 * route.h
 *	  Any statement on any node.
 */
#ifndef TIPPY_ROUTE_H
#define TIPPY_ROUTE_H

extern void tippy_route_init(void);

#endif /* TIPPY_ROUTE_H */

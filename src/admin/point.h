/*
 * point.h
 *	  The rows of tippy.restore_points.
 */
#ifndef TIPPY_ADMIN_POINT_H
#define TIPPY_ADMIN_POINT_H

/* The text of the cluster's records at a point, or NULL if this node has no such point. */
extern char *tippy_point_records(const char *name);

#endif /* TIPPY_ADMIN_POINT_H */

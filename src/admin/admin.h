/*
 * admin.h
 *	  What the status views have in common.
 */
#ifndef TIPPY_ADMIN_H
#define TIPPY_ADMIN_H

#include "common/key.h"

/* The names behind an origin, as text; false if it is unknown here. */
extern bool tippy_origin_names(TippyOrigin origin, Datum *region, Datum *node);

#endif /* TIPPY_ADMIN_H */

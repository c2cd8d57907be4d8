/*
 * region.h
 *	  Where a session's new rows are homed; see also tippy_write_node().
 */
#ifndef TIPPY_REGION_H
#define TIPPY_REGION_H

extern void tippy_region_init(void);

#endif /* TIPPY_REGION_H */

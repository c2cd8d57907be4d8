/*
 * role.h
 *	  Tell other nodes from clients.
 */
#ifndef TIPPY_ROLE_H
#define TIPPY_ROLE_H

/* May the current role do what other nodes do? */
extern bool tippy_role_is_peer(void);

#endif /* TIPPY_ROLE_H */

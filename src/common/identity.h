/*
 * identity.h
 *	  This server's names.
 */
#ifndef TIPPY_IDENTITY_H
#define TIPPY_IDENTITY_H

#include "common/key.h"

#define TIPPY_NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

extern char *tippy_region;
extern char *tippy_node;

/* The origin of the keys that this server issues. */
extern TippyOrigin tippy_my_origin;

extern void tippy_identity_init(void);
extern void tippy_check_name(const char *setting, const char *value);

#endif /* TIPPY_IDENTITY_H */

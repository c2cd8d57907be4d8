/*
 * secrets.h
 *	  Settings that may hold passwords.
 */
#ifndef TIPPY_SECRETS_H
#define TIPPY_SECRETS_H

#include "utils/guc.h"

extern void tippy_secrets_init(void);

/* The value of tippy.peer_conninfo as it was written, and whether it has a password. */
extern const char *tippy_peer_conninfo(void);
extern bool tippy_peer_conninfo_has_secret(void);

/* A check hook that blanks the user names and passwords in a list of URLs. */
extern bool tippy_mask_urls(char **value, void **extra, GucSource source);

/* The first line of tippy.etcd_password_file. */
extern char *tippy_etcd_password(void);

#endif /* TIPPY_SECRETS_H */

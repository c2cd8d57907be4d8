/*
 * settings.h
 *	  The settings of a cluster's node.
 */
#ifndef TIPPY_SETTINGS_H
#define TIPPY_SETTINGS_H

extern char *tippy_etcd;
extern char *tippy_etcd_ca_file;
extern char *tippy_etcd_cert_file;
extern char *tippy_etcd_key_file;
extern char *tippy_etcd_user;
extern char *tippy_etcd_password_file;
extern char *tippy_cluster;
extern char *tippy_advertise;
extern int tippy_failure_timeout;
extern bool tippy_failover;
extern bool tippy_force_drop;

extern void tippy_settings_init(void);

/* Raise, naming every setting that is missing, wrong or too low for a member. */
extern void tippy_settings_check(void);

static inline bool
tippy_has_etcd(void)
{
	return tippy_etcd[0] != '\0';
}

#endif /* TIPPY_SETTINGS_H */

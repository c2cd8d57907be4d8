/*
 * commands.h
 *	  What the commands that create, drop, rename and copy databases mean for a member.
 */
#ifndef TIPPY_CLUSTER_COMMANDS_H
#define TIPPY_CLUSTER_COMMANDS_H

extern void tippy_cluster_commands_init(void);

#endif /* TIPPY_CLUSTER_COMMANDS_H */

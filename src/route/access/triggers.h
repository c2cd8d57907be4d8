/*
 * triggers.h
 *	  Whether a table's triggers let a statement run on another node by itself.
 */
#ifndef TIPPY_TRIGGERS_H
#define TIPPY_TRIGGERS_H

#include "nodes/bitmapset.h"
#include "nodes/nodes.h"
#include "utils/relcache.h"

/* What must hold for the statement to be sent away. */
#define TIPPY_NEEDS_COORDINATOR 0x01 /* it never may be */
#define TIPPY_NEEDS_HOMED_ROWS 0x02	 /* all its rows have home values that name a shard */
#define TIPPY_NEEDS_OLD_ROWS 0x04	 /* none of its rows was written by this transaction */

/*
 * For the planner.  The command is INSERT, UPDATE or DELETE; for a statement that
 * does several, add up the answers.  The columns that an UPDATE assigns are offset
 * by FirstLowInvalidHeapAttributeNumber.  The answer can rest on other tables'
 * triggers: their OIDs are added to "tables", and the plan must depend on them.
 */
extern int tippy_triggers_need(Relation rel, CmdType command, const Bitmapset *columns, List **tables);

/* For the start of each execution.  "homed": the statement names its rows by such values. */
extern bool tippy_triggers_allow_sending(int needs, bool homed);

#endif /* TIPPY_TRIGGERS_H */

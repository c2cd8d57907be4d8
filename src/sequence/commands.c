/*
 * commands.c
 *	  The utility statements that use or change sequences, on each node that runs them.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "commands/tablecmds.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"

#include "common/compat.h"
#include "keys/lane.h"
#include "keys/shelf.h"
#include "repl/shared.h"
#include "sequence/internal.h"
#include "sequence/sequence.h"

static ProcessUtility_hook_type next_utility;

static bool
moves_bounds(const AlterSeqStmt *command)
{
	static const char *const options[] = {"as", "increment", "maxvalue", "minvalue"};
	ListCell *cell;

	foreach (cell, command->options)
		for (size_t i = 0; i < lengthof(options); i++)
			if (strcmp(lfirst_node(DefElem, cell)->defname, options[i]) == 0)
				return true;
	return false;
}

/* Have PostgreSQL take a shared sequence to have come as far as an ordinal. */
static void
unseal(const TippyKeySource *source, int64 ordinal)
{
	FormData_pg_sequence form = tippy_sequence_form(source->relid);
	int64 value = tippy_ordinal(source->increment, ordinal);

	tippy_native_set(source->relid, (TippyPosition){Min(Max(value, form.seqmin), form.seqmax), true});
}

/*
 * ALTER SEQUENCE checks the current value against new bounds, so show it what
 * this node has issued.  Returns the sequence if it must be sealed again.
 */
static Oid
before_alter_sequence(const AlterSeqStmt *command)
{
	const TippyKeySource *source;
	int64 highest;
	int64 set;
	Oid sequence;

	if (!moves_bounds(command))
		return InvalidOid;
	sequence = RangeVarGetRelidExtended(command->sequence, ShareRowExclusiveLock, RVR_MISSING_OK,
										RangeVarCallbackOwnsRelation, NULL);
	if (!OidIsValid(sequence) || (source = tippy_shared_sequence(sequence)) == NULL)
		return InvalidOid;
	set = tippy_shelf_await(source->token, 0)->set;
	highest = tippy_lane_highest(source->token);
	unseal(source, Max(highest, set));
	return sequence;
}

/* TRUNCATE of a table that only this node has would restart its sequence here alone. */
static void
check_restarts(void)
{
	ListCell *cell;

	foreach (cell, tippy_sources())
	{
		const TippyKeySource *source = lfirst(cell);
		LOCKTAG tag;
		Oid table;
		int32 column;

		SET_LOCKTAG_RELATION(tag, MyDatabaseId, source->relid);
		if (source->column == InvalidAttrNumber && tippy_lock_held_by_me(&tag, AccessExclusiveLock) &&
			sequenceIsOwned(source->relid, DEPENDENCY_AUTO, &table, &column) && !tippy_relation_is_shared(table) &&
			!tippy_native_get(source->relid).called)
			ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
							errmsg("cannot restart shared sequence \"%s\" with a table that is on one node only",
								   get_rel_name(source->relid)),
							errhint("Leave out RESTART IDENTITY, and use ALTER SEQUENCE ... RESTART.")));
	}
}

static bool
drops_tippy(const DropStmt *command)
{
	ListCell *cell;

	if (command->removeType == OBJECT_EXTENSION)
		foreach (cell, command->objects)
			if (strcmp(strVal(lfirst(cell)), "tippy") == 0)
				return true;
	return false;
}

/* Sequences that outlive the extension go on above all that was leased. */
static void
release_sequences(void)
{
	ListCell *cell;

	foreach (cell, tippy_sources())
	{
		const TippyKeySource *source = lfirst(cell);
		const TippyBlocks *blocks = source->column == InvalidAttrNumber ? tippy_shelf_get(source->token) : NULL;
		int64 highest;

		if (blocks == NULL)
			continue;
		highest = Max(blocks->set, blocks->lent);
		for (int i = 0; i < blocks->count; i++)
			if (blocks->blocks[i].holder != TIPPY_NO_HOLDER)
				highest = Max(highest, blocks->blocks[i].last);
		unseal(source, highest);
	}
}

/* Does the statement have expressions that it evaluates once, without the planner?  Redirect them if asked to. */
static bool
has_direct_calls(Node *statement, bool redirect)
{
	bool found = false;
	ListCell *cell;

	if (IsA(statement, ExecuteStmt))
		return tippy_raw_calls((Node *) ((ExecuteStmt *) statement)->params, redirect);
	if (IsA(statement, CallStmt))
	{
		CallStmt *call = (CallStmt *) statement;
		Node *redirected = tippy_redirect((Node *) call->funcexpr);

		found = !equal(redirected, call->funcexpr);
		if (redirect)
			call->funcexpr = (FuncExpr *) redirected;
	}
	else if (IsA(statement, AlterTableStmt))
	{
		foreach (cell, ((AlterTableStmt *) statement)->cmds)
			if (lfirst_node(AlterTableCmd, cell)->subtype == AT_AlterColumnType)
				found |=
					tippy_raw_calls(castNode(ColumnDef, lfirst_node(AlterTableCmd, cell)->def)->raw_default, redirect);
	}
	return found;
}

static void
process_utility(PlannedStmt *plan, const char *text, bool read_only_tree, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	ProcessUtility_hook_type process = next_utility ? next_utility : standard_ProcessUtility;
	Node *statement = plan->utilityStmt;
	Oid unsealed = InvalidOid;
	bool numbers = false;
	uint64 rows;

	if (IsA(statement, TransactionStmt) || IsA(statement, VariableSetStmt) || !tippy_in_cluster())
	{
		process(plan, text, read_only_tree, context, params, environment, dest, completion);
		return;
	}

	if (IsA(statement, CopyStmt) && ((CopyStmt *) statement)->is_from &&
		tippy_copy_with_sequences((CopyStmt *) statement, text, environment, &rows))
	{
		if (completion != NULL)
			SetQueryCompletion(completion, CMDTAG_COPY, rows);
		CommandCounterIncrement();
		return;
	}

	if (has_direct_calls(statement, false))
	{
		plan = copyObject(plan);
		has_direct_calls(statement = plan->utilityStmt, true);
	}
	if (IsA(statement, AlterSeqStmt) && !XactReadOnly)
		unsealed = before_alter_sequence((AlterSeqStmt *) statement);
	else if (IsA(statement, AlterTableStmt) && !XactReadOnly && context != PROCESS_UTILITY_SUBCOMMAND)
		numbers = tippy_numbering_begin((AlterTableStmt *) statement);
	else if (IsA(statement, DropStmt) && !XactReadOnly && drops_tippy((DropStmt *) statement) && superuser())
		release_sequences();

	process(plan, text, read_only_tree, context, params, environment, dest, completion);

	if (numbers)
		tippy_numbering_end();
	else if (IsA(statement, CreateSeqStmt) && context == PROCESS_UTILITY_SUBCOMMAND)
		tippy_numbering_add((CreateSeqStmt *) statement);
	else if (IsA(statement, DiscardStmt) && (((DiscardStmt *) statement)->target == DISCARD_ALL ||
											 ((DiscardStmt *) statement)->target == DISCARD_SEQUENCES))
		tippy_values_discard();
	else if (IsA(statement, TruncateStmt) && ((TruncateStmt *) statement)->restart_seqs)
		check_restarts();
	else if (OidIsValid(unsealed))
	{
		/* One that was restarted is left for tippy_sequences_follow() to find. */
		CommandCounterIncrement();
		if (tippy_native_get(unsealed).called)
			tippy_native_seal(unsealed);
	}
}

void
tippy_sequence_init(void)
{
	tippy_values_init();
	tippy_redirect_init();
	tippy_numbering_init();
	tippy_follow_init();
	tippy_borrow_init();

	next_utility = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
}

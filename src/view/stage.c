/*
 * stage.c
 *	  Run a stage of a view through PostgreSQL's planner and executor.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "nodes/makefuncs.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/queryenvironment.h"
#include "utils/snapmgr.h"

#include "common/compat.h"
#include "view/definition.h"

/* One plan serves every size of input. */
#define ASSUMED_ROWS 200

typedef struct Receiver
{
	DestReceiver base;
	TippyRowSink sink;
	void *argument;
	MemoryContext scratch;
} Receiver;

static char *
input_name(int number)
{
	return psprintf("tippy input %d", number);
}

RangeTblEntry *
tippy_stage_input(const TippyDefinition *definition, int number)
{
	TupleDesc columns = definition->inputs[number].tagged;
	RangeTblEntry *entry = makeNode(RangeTblEntry);

	entry->rtekind = RTE_NAMEDTUPLESTORE;
	entry->enrname = input_name(number);
	entry->enrtuples = ASSUMED_ROWS;
	entry->eref = makeAlias(entry->enrname, NIL);
	entry->inFromCl = true;
	for (int i = 0; i < columns->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(columns, i);

		entry->eref->colnames = lappend(entry->eref->colnames, makeString(NameStr(column->attname)));
		entry->coltypes = lappend_oid(entry->coltypes, column->atttypid);
		entry->coltypmods = lappend_int(entry->coltypmods, column->atttypmod);
		entry->colcollations = lappend_oid(entry->colcollations, column->attcollation);
	}
	return entry;
}

/* A nested loop that is chosen for few rows would be quadratic in many. */
static void
plan_stage(TippyDefinition *definition, TippyStage *stage)
{
	int level = NewGUCNestLevel();
	PlannedStmt *plan;
	MemoryContext caller;

	(void) set_config_option("enable_nestloop", "off", PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	(void) set_config_option("enable_hashjoin", "on", PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	(void) set_config_option("jit", "off", PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	plan = pg_plan_query(copyObject(stage->query), "", 0, NULL);
	AtEOXact_GUC(false, level);

	caller = MemoryContextSwitchTo(definition->context);
	stage->plan = copyObject(plan);
	MemoryContextSwitchTo(caller);
}

static bool
receive_row(TupleTableSlot *row, DestReceiver *base)
{
	Receiver *receiver = (Receiver *) base;
	MemoryContext caller = MemoryContextSwitchTo(receiver->scratch);

	slot_getallattrs(row);
	receiver->sink(row, receiver->argument);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(receiver->scratch);
	return true;
}

static void
start_receiving(DestReceiver *base, int operation, TupleDesc columns)
{
}

static void
stop_receiving(DestReceiver *base)
{
}

void
tippy_stage_run(TippyDefinition *definition, TippyStage *stage, Tuplestorestate **rows, TippyRowSink sink,
				void *argument)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "tippy view stage", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Receiver receiver = {{receive_row, start_receiving, stop_receiving, stop_receiving, DestNone}, sink, argument};
	QueryEnvironment *environment = create_queryEnv();
	QueryDesc *query;

	receiver.scratch = AllocSetContextCreate(context, "tippy view row", ALLOCSET_DEFAULT_SIZES);
	if (stage->plan == NULL)
		plan_stage(definition, stage);
	for (int i = 0; i < definition->ninputs; i++)
	{
		EphemeralNamedRelation relation;

		if (rows[i] == NULL)
			continue;
		relation = palloc0(sizeof(EphemeralNamedRelationData));
		relation->md.name = input_name(i);
		relation->md.tupdesc = definition->inputs[i].tagged;
		relation->md.enrtype = ENR_NAMED_TUPLESTORE;
		relation->reldata = rows[i];
		register_ENR(environment, relation);
	}

	query =
		CreateQueryDesc(stage->plan, "", GetActiveSnapshot(), InvalidSnapshot, &receiver.base, NULL, environment, 0);
	ExecutorStart(query, 0);
	tippy_executor_run(query);
	ExecutorFinish(query);
	ExecutorEnd(query);
	FreeQueryDesc(query);

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

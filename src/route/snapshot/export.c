/*
 * export.c
 *	  Share the cut of an exported snapshot with the sessions that import it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/procarray.h"

#include "common/shared.h"
#include "route/history/history.h"
#include "route/snapshot/export.h"

/* One for each backend, which changes it under the history's lock. */
typedef struct Export
{
	dsa_pointer cut;
	int size;
} Export;

static Export *exports;

static Export *
export_of(const PGPROC *proc)
{
	return &exports[proc - ProcGlobal->allProcs];
}

bool
tippy_export_exists(void)
{
	return DsaPointerIsValid(export_of(MyProc)->cut);
}

void
tippy_export_begin(const TippyCut *cut)
{
	StringInfoData bytes;
	dsa_pointer copy;

	initStringInfo(&bytes);
	tippy_cut_put(&bytes, cut);
	copy = dsa_allocate(tippy_history_area(), bytes.len);
	memcpy(dsa_get_address(tippy_history_area(), copy), bytes.data, bytes.len);

	(void) tippy_history_lock(LW_EXCLUSIVE);
	*export_of(MyProc) = (Export){copy, bytes.len};
	tippy_history_unlock();
}

void
tippy_export_end(void)
{
	if (!tippy_export_exists())
		return;
	(void) tippy_history_lock(LW_EXCLUSIVE);
	dsa_free(tippy_history_area(), export_of(MyProc)->cut);
	export_of(MyProc)->cut = InvalidDsaPointer;
	tippy_history_unlock();
}

PGPROC *
tippy_exporter_of(const char *name)
{
	FILE *file = AllocateFile(psprintf("pg_snapshots/%s", name), PG_BINARY_R);
	PGPROC *proc;
	int pid = 0;

	if (file == NULL)
		return NULL;
	if (fscanf(file, "vxid:%*s pid:%d", &pid) != 1) /* NOLINT(cert-err34-c) */
		pid = 0;
	FreeFile(file);
	proc = BackendPidGetProc(pid);
	return proc != NULL && proc - ProcGlobal->allProcs < MaxBackends ? proc : NULL;
}

TippyCut *
tippy_export_read(const PGPROC *exporter)
{
	const Export *export = export_of(exporter);
	StringInfoData bytes = {.len = export->size};
	TippyCut *cut;

	if (!DsaPointerIsValid(export->cut))
		return NULL;
	bytes.data = dsa_get_address(tippy_history_area(), export->cut);
	cut = palloc(sizeof(TippyCut));
	tippy_cut_get(&bytes, cut);
	return cut;
}

static Size
exports_size(void)
{
	return MaxBackends * sizeof(Export);
}

static void
start_exports(void *memory, LWLockPadded *locks)
{
	exports = memory;
}

void
tippy_export_init(void)
{
	static const TippySharedArea area = {"tippy exported cuts", 0, exports_size, start_exports};

	tippy_shared_request(&area);
}

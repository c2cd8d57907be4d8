/*
 * border.cpp
 *	  The functions of engine.h that any open engine has.
 */
#include "store/border.h"

using tippy::guard;

bool
tippy_engine_write(TippyEngine *engine, const char *entries, size_t size, TippyEngineError *error)
{
	return guard(error, [&] { engine->write(entries, size); });
}

bool
tippy_engine_get(TippyEngine *engine, const char *keys, size_t size, TippyEngineBuffer *out, TippyEngineError *error)
{
	return guard(error, [&] { engine->get(keys, size, out); });
}

bool
tippy_engine_scan(TippyEngine *engine, const char *range, bool with_data, uint32_t limit, TippyEngineBuffer *out,
				  bool *more, TippyEngineError *error)
{
	return guard(error, [&] { *more = engine->scan(range, with_data, limit, out); });
}

bool
tippy_engine_measure(TippyEngine *engine, const char *ranges, size_t size, TippyEngineBuffer *out,
					 TippyEngineError *error)
{
	return guard(error, [&] { engine->measure(ranges, size, out); });
}

bool
tippy_engine_tables(TippyEngine *engine, uint64_t skip, TippyEngineBuffer *out, uint64_t *generation, bool *more,
					TippyEngineError *error)
{
	return guard(error, [&] { *more = engine->list_tables(skip, out, generation); });
}

uint64_t
tippy_engine_generation(TippyEngine *engine)
{
	return engine->generation();
}

bool
tippy_engine_sync(TippyEngine *engine, uint64_t position, TippyEngineError *error)
{
	return guard(error, [&] { engine->sync(position); });
}

bool
tippy_engine_release(TippyEngine *engine, TippyEngineError *error)
{
	return guard(error, [&] { engine->release(); });
}

bool
tippy_engine_check(TippyEngine *engine, TippyEngineError *error)
{
	return guard(error, [&] { engine->check_files(); });
}

bool
tippy_engine_compact(TippyEngine *engine, const char *range, uint64_t *ticket, TippyEngineError *error)
{
	return guard(error, [&] { *ticket = engine->compact(range); });
}

bool
tippy_engine_compacted(TippyEngine *engine, uint64_t ticket, bool *done, TippyEngineError *error)
{
	return guard(error, [&] { *done = engine->is_compacted(ticket); });
}

bool
tippy_engine_is_healthy(TippyEngine *engine, TippyEngineError *error)
{
	return guard(error, [&] { engine->check_health(); });
}

bool
tippy_engine_stats(TippyEngine *engine, TippyEngineStats *stats, TippyEngineError *error)
{
	return guard(error, [&] { engine->count(stats); });
}

/*
 * border.h
 *	  The C++ side of engine.h, which LevelDB on local disk and a memory node both stand behind.
 */
#ifndef TIPPY_BORDER_H
#define TIPPY_BORDER_H

#include <cstdio>

#include "store/disk.h"

/* Each stands for a function of engine.h, and throws where that would fail. */
struct TippyEngine
{
	virtual ~TippyEngine() = default;

	virtual void write(const char *entries, size_t size) = 0;
	virtual void get(const char *keys, size_t size, TippyEngineBuffer *out) = 0;
	virtual bool scan(const char *range, bool with_data, uint32_t limit, TippyEngineBuffer *out) = 0;
	virtual bool list_tables(uint64_t skip, TippyEngineBuffer *out, uint64_t *generation) = 0;
	virtual uint64_t generation() const = 0;
	virtual void measure(const char *ranges, size_t size, TippyEngineBuffer *out) = 0;
	virtual void sync(uint64_t position) = 0;
	virtual void release() = 0;
	virtual void check_files() = 0;
	virtual uint64_t compact(const char *range) = 0;
	virtual bool is_compacted(uint64_t ticket) = 0;
	virtual void check_health() = 0;
	virtual void count(TippyEngineStats *stats) = 0;
};

namespace tippy
{

/* The border between C and C++: no exception passes it. */
template <typename Work>
bool
guard(TippyEngineError *error, Work work)
{
	auto fail = [error](TippyFault fault, const char *message)
	{
		error->fault = fault;
		(void) snprintf(error->message, sizeof(error->message), "%s", message);
		return false;
	};

	try
	{
		work();
		return true;
	}
	catch (const Failure &failure)
	{
		return fail(failure.fault, failure.what());
	}
	catch (const std::bad_alloc &)
	{
		return fail(TIPPY_FAULT_MEMORY, "out of memory");
	}
	catch (const std::exception &exception)
	{
		return fail(TIPPY_FAULT_IO, exception.what());
	}
}

} // namespace tippy

#endif /* TIPPY_BORDER_H */

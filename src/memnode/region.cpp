/*
 * region.cpp
 *	  Memory that a transport may let the other side reach.
 */
#include <sys/mman.h>

#include <atomic>

#include "memnode/transport.h"

namespace tippy::memnode
{

static char *
map_pages(size_t size)
{
	void *pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (pages == MAP_FAILED)
		throw std::bad_alloc();
	return static_cast<char *>(pages);
}

static std::atomic<uint32_t> regions_made{0};

Region::Region(size_t size) : data(map_pages(size)), size(size), serial(++regions_made)
{
}

Region::~Region()
{
	registrations.clear();
	munmap(data, size);
}

} // namespace tippy::memnode

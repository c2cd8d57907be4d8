/*
 * fuzz.cpp
 *	  libFuzzer's entry to the parser of all that a memory node or a server receives.
 */
#include <cstdlib>

#include "memnode/wire.h"

using namespace tippy::memnode;

/* A checksum that the fuzzer need not guess. */
uint32_t
tippy_extend_crc(uint32_t /* crc */, const char * /* data */, size_t /* size */)
{
	return 0;
}

/* Go through entries as the engine does, which trusts them.  The copy has no spare bytes to hide an overrun. */
static void
use_entries(const std::string &text)
{
	std::vector<char> entries(text.begin(), text.end());
	const char *end = entries.data() + entries.size();
	const char *at = entries.data();

	for (TippyEntry entry; at < end;)
		at = tippy_entry_read(at, &entry);
	if (at != end)
		abort();
}

static void
use_name(const std::string &name)
{
	if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos || name.empty() || name[0] == '.')
		abort();
}

/* What is accepted must be safe to use, and the only way to say what it says. */
static void
try_frame(const std::vector<char> &bytes)
{
	std::string_view frame(bytes.data(), bytes.size());
	Message message;

	try
	{
		message = decode(frame);
	}
	catch (const tippy::Failure &)
	{
		return;
	}
	if (encode(message) != frame)
		abort();
	if (auto *batch = std::get_if<Batch>(&message))
		use_entries(batch->entries);
	else if (auto *get = std::get_if<Get>(&message))
		use_entries(get->keys);
	else if (auto *scan = std::get_if<Scan>(&message))
		use_entries(scan->range);
	else if (auto *measure = std::get_if<Measure>(&message))
		use_entries(measure->ranges);
	else if (auto *compact = std::get_if<Compact>(&message))
		use_entries(compact->range);
	else if (auto *hello = std::get_if<Hello>(&message))
		use_name(hello->store);
	else if (auto *fetch = std::get_if<Fetch>(&message))
		use_name(fetch->name);
	else if (auto *put = std::get_if<Put>(&message))
		use_name(put->name);
	else if (auto *listing = std::get_if<Listing>(&message))
		for (const ListedFile &file : listing->files)
			use_name(file.name);
}

/* The input is tried as a frame, and as what follows a right header. */
extern "C" int
LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	uint32_t header[] = {static_cast<uint32_t>(size), 0};
	std::vector<char> frame(frame_header + size);

	memcpy(frame.data(), header, sizeof(header));
	std::copy(data, data + size, frame.begin() + frame_header);
	try_frame(frame);
	try_frame({data, data + size});
	return 0;
}

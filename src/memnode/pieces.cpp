/*
 * pieces.cpp
 *	  What both sides need to send a point and its files.
 */
#include <fcntl.h>
#include <unistd.h>

#include "memnode/pieces.h"

namespace tippy::memnode
{

Listing
to_listing(const Point &point)
{
	Listing listing = {point.number, point.position, point.state, {}};

	for (const auto &[name, extent] : point.files)
		listing.files.push_back({name, extent.size, extent.crc});
	return listing;
}

void
write_listing(const Points &points, const Listing &listing, bool in_backup)
{
	Point point = {listing.number, listing.position, in_backup, listing.state, {}};

	for (const ListedFile &file : listing.files)
		point.files[file.name] = {file.size, file.crc};
	points.check_files(point);
	for (const ListedFile &file : listing.files)
		points.leveldb.sync(file.name);
	points.leveldb.sync();
	points.write(point);
}

void
read_piece(const std::string &path, uint64_t offset, size_t size, char *to)
{
	Descriptor file(path, O_RDONLY);

	for (size_t done = 0; done < size;)
	{
		ssize_t count = pread(file.fd, to + done, size - done, static_cast<off_t>(offset + done));

		if (count < 0)
			throw system_failure("read file", path, errno);
		if (count == 0)
			throw Failure(TIPPY_FAULT_DAMAGE, "file \"" + path + "\" is too short");
		done += count;
	}
}

void
append_piece(const std::string &path, std::string_view bytes)
{
	Descriptor file(path, O_WRONLY | O_CREAT | O_APPEND);

	while (!bytes.empty())
	{
		ssize_t count = write(file.fd, bytes.data(), bytes.size());

		if (count < 0)
			throw system_failure("write file", path, errno);
		bytes.remove_prefix(count);
	}
}

} // namespace tippy::memnode

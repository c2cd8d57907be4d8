/*
 * point.cpp
 *	  Write points, and roll back to one.
 *
 * A point is a text file that never changes, named by its number:
 *
 *		tippy store FORMAT
 *		position DECIMAL
 *		backup 0|1
 *		state HEXADECIMAL
 *		file NAME LENGTH CRC	once for each table, log and the manifest
 *		crc DECIMAL				CRC-32C of the lines above
 *
 * Logs and the manifest have a CRC here because LevelDB takes some damage to
 * them for the end of the file, and says nothing.
 */
#include <algorithm>
#include <sstream>

#include <leveldb/db.h>
#include <leveldb/filter_policy.h>

#include "store/point.h"

namespace tippy
{

constexpr size_t block_size = size_t{8} * 1024;
constexpr size_t table_size = size_t{8} * 1024 * 1024;

int bloom_bits_per_key = 10;

static const char *const hex_digits = "0123456789abcdef";

bool
is_table(const std::string &name)
{
	return ends_with(name, ".ldb");
}

bool
is_log(const std::string &name)
{
	return ends_with(name, ".log");
}

bool
is_manifest(const std::string &name)
{
	return name.rfind("MANIFEST-", 0) == 0;
}

leveldb::Options
table_options()
{
	static const leveldb::FilterPolicy *const bloom = leveldb::NewBloomFilterPolicy(bloom_bits_per_key);
	leveldb::Options options;

	options.paranoid_checks = true;
	options.filter_policy = bloom;
	options.block_size = block_size;
	options.max_file_size = table_size;
	return options;
}

static std::string
to_hex(const std::string &bytes)
{
	std::string text;

	for (unsigned char byte : bytes)
		text.append({hex_digits[byte >> 4], hex_digits[byte & 15]});
	return text;
}

static std::string
from_hex(const std::string &text)
{
	std::string bytes;

	for (size_t i = 0; i < text.size(); i += 2)
		bytes.push_back(static_cast<char>(std::stoi(text.substr(i, 2), nullptr, 16)));
	return bytes;
}

Points::Points(const TippyEngineOptions &options)
	: root(options.directory, options.sync), leveldb(root.child("leveldb")), points_(root.child("points")),
	  options_(options)
{
}

uint32_t
Points::crc(const std::string &bytes) const
{
	return options_.crc(0, bytes.data(), bytes.size());
}

void
Points::write(const Point &point) const
{
	std::string text = "tippy store " + std::to_string(TIPPY_STORE_FORMAT) + "\n";

	text += "position " + std::to_string(point.position) + "\n";
	text += point.in_backup ? "backup 1\n" : "backup 0\n";
	text += "state " + to_hex(point.state) + "\n";
	for (const auto &[name, extent] : point.files)
		text += "file " + name + " " + std::to_string(extent.size) + " " + std::to_string(extent.crc) + "\n";
	points_.write(std::to_string(point.number), text + "crc " + std::to_string(crc(text)) + "\n");
}

Point
Points::read(uint64_t number) const
{
	std::string name = std::to_string(number);
	std::string text = points_.read(name);
	std::istringstream in(text);
	std::string word;
	std::string kind;
	std::string state;
	int format = 0;
	Point point;

	/* Another format may have another checksum, so the version comes first. */
	if (in >> word >> kind >> format && word == "tippy" && format != TIPPY_STORE_FORMAT)
		throw Failure(TIPPY_FAULT_VERSION, "file \"" + points_.path(name) + "\" has format " + std::to_string(format) +
											   ", but this version of tippy reads format " +
											   std::to_string(TIPPY_STORE_FORMAT));

	size_t end = text.rfind("crc ");

	if (end == std::string::npos || text.substr(end) != "crc " + std::to_string(crc(text.substr(0, end))) + "\n")
		throw Failure(TIPPY_FAULT_DAMAGE, "file \"" + points_.path(name) + "\" is damaged: checksum mismatch");

	point.number = number;
	in >> word >> point.position >> word >> point.in_backup >> word >> state;
	point.state = from_hex(state);
	while (in >> word && word == "file" && in >> name)
		in >> point.files[name].size >> point.files[name].crc;
	return point;
}

/* Newest first. */
std::vector<uint64_t>
Points::numbers() const
{
	std::vector<uint64_t> found;

	for (const std::string &name : points_.list())
		if (name.find_first_not_of("0123456789") == std::string::npos)
			found.push_back(std::stoull(name));
	std::sort(found.rbegin(), found.rend());
	return found;
}

Point
Points::newest() const
{
	return choose(0);
}

void
Points::remove_others(const Point &point) const
{
	for (uint64_t number : numbers())
		if (number != point.number)
			points_.remove(std::to_string(number));
}

/*
 * After a crash the newest point is whole.  A backup may hold points that were
 * made while it copied, without all their files, so it takes the oldest that
 * reaches its start.  That one was made before the copying began: either before
 * the backup, or for the backup's own checkpoint.
 */
Point
Points::choose(uint64_t backup_start) const
{
	Point chosen;

	for (uint64_t number : numbers())
	{
		Point point = read(number);

		if (point.position < backup_start)
			break;
		chosen = point;
		if (backup_start == 0 || !point.in_backup)
			break;
	}
	if (chosen.number == 0)
		throw Failure(TIPPY_FAULT_INCOMPLETE, "directory \"" + points_.path() + "\" holds no point" +
												  (backup_start != 0 ? " as new as the start of the backup" : ""));
	return chosen;
}

void
Points::check_files(const Point &point) const
{
	for (const auto &[name, needed] : point.files)
	{
		uint64_t size = 0;

		if (!leveldb.find(name, &size))
			throw Failure(TIPPY_FAULT_INCOMPLETE, "file \"" + leveldb.path(name) + "\" is missing");
		if (size < needed.size)
			throw Failure(TIPPY_FAULT_INCOMPLETE, "file \"" + leveldb.path(name) + "\" has " + std::to_string(size) +
													  " of its " + std::to_string(needed.size) + " bytes");
		if (!is_table(name) && crc(leveldb.read(name).substr(0, needed.size)) != needed.crc)
			throw Failure(TIPPY_FAULT_DAMAGE, "file \"" + leveldb.path(name) + "\" is damaged: checksum mismatch");
	}
}

/* May be interrupted anywhere and repeated. */
void
Points::roll_back(const Point &point) const
{
	remove_others(point);
	points_.sync();

	for (const std::string &name : leveldb.list())
	{
		auto file = point.files.find(name);
		uint64_t size = 0;

		if (!leveldb.find(name, &size))
			continue;
		if (file == point.files.end())
			leveldb.remove(name);
		else if (size > file->second.size)
			leveldb.truncate(name, file->second.size);
	}
	for (const auto &file : point.files)
		if (is_manifest(file.first))
			leveldb.write("CURRENT", file.first + "\n");
}

void
Points::create() const
{
	root.create();
	leveldb.create();
	points_.create();
}

/*
 * Make a point of whatever can still be read.  LevelDB moves the files that it
 * replaces to a directory "lost".  Values never change, so none that turns up
 * can be a wrong one.
 */
Point
Points::salvage(uint64_t backup_start, const std::string &first_state) const
{
	std::vector<uint64_t> taken = numbers();
	Point point;

	create();
	point.state = first_state;
	try
	{
		point = choose(backup_start);
		roll_back(point);
	}
	catch (const Failure &failure)
	{
		if (failure.fault != TIPPY_FAULT_DAMAGE && failure.fault != TIPPY_FAULT_INCOMPLETE)
			throw;
	}

	if (!leveldb.list().empty())
	{
		leveldb::Status status = leveldb::RepairDB(leveldb.path(), table_options());

		if (!status.ok())
			throw Failure(TIPPY_FAULT_IO, status.ToString());
	}

	point.number = taken.empty() ? 1 : taken.front() + 1;
	point.in_backup = false;
	point.files.clear();
	for (const std::string &name : leveldb.list())
	{
		if (!is_table(name) && !is_manifest(name))
			continue;
		leveldb.sync(name);
		leveldb.find(name, &point.files[name].size);
		if (is_manifest(name))
			point.files[name].crc = crc(leveldb.read(name));
	}
	leveldb.sync();
	write(point);
	roll_back(point);
	return point;
}

Point
Points::recover(bool may_create, uint64_t backup_start, const std::string &first_state) const
{
	Point point;

	if (may_create && numbers().empty() && leveldb.list().empty())
	{
		create();
		point.number = 1;
		point.state = first_state;
		write(point);
		return point;
	}
	if (options_.salvage)
		return salvage(backup_start, first_state);

	point = choose(backup_start);
	check_files(point);
	create();
	roll_back(point);
	return point;
}

} // namespace tippy

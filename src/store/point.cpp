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
 *		file NAME LENGTH		once for each table, log and the manifest
 *		sum DECIMAL				FNV-1a, 64 bits, of the lines above
 */
#include <algorithm>
#include <sstream>

#include "store/point.h"

namespace tippy
{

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

static std::string
sum_line(const std::string &text)
{
	uint64_t sum = 0xcbf29ce484222325;

	for (unsigned char byte : text)
		sum = (sum ^ byte) * 0x100000001b3;
	return "sum " + std::to_string(sum) + "\n";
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
	  salvage_(options.salvage)
{
}

void
Points::write(const Point &point) const
{
	std::string text = "tippy store " + std::to_string(TIPPY_STORE_FORMAT) + "\n";

	text += "position " + std::to_string(point.position) + "\n";
	text += point.in_backup ? "backup 1\n" : "backup 0\n";
	text += "state " + to_hex(point.state) + "\n";
	for (const auto &[name, size] : point.files)
		text += "file " + name + " " + std::to_string(size) + "\n";
	points_.write(std::to_string(point.number), text + sum_line(text));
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

	size_t end = text.rfind("sum ");

	if (end == std::string::npos || text.substr(end) != sum_line(text.substr(0, end)))
		throw Failure(TIPPY_FAULT_DAMAGE, "file \"" + points_.path(name) + "\" is damaged: checksum mismatch");

	point.number = number;
	in >> word >> point.position >> word >> point.in_backup >> word >> state;
	point.state = from_hex(state);
	while (in >> word && word == "file" && in >> name)
		in >> point.files[name];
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
		if (size < needed)
			throw Failure(TIPPY_FAULT_INCOMPLETE, "file \"" + leveldb.path(name) + "\" has " + std::to_string(size) +
													  " of its " + std::to_string(needed) + " bytes");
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
		else if (size > file->second)
			leveldb.truncate(name, file->second);
	}
	for (const auto &file : point.files)
		if (is_manifest(file.first))
			leveldb.write("CURRENT", file.first + "\n");
}

Point
Points::recover(uint64_t backup_start, const std::string &first_state) const
{
	/* It stands outside the store, to tell a store that was lost from one that never was. */
	const Directory outside(".", true);
	const std::string marker = "TIPPY_VERSION";
	const std::string format = std::to_string(TIPPY_STORE_FORMAT);
	uint64_t size = 0;
	bool marked = outside.find(marker, &size);
	Point point;

	if (marked)
	{
		std::string found = outside.read(marker);

		if (found != format + "\n")
			throw Failure(TIPPY_FAULT_VERSION, "file \"" + marker + "\" names format " +
												   found.substr(0, std::min<size_t>(found.find('\n'), 20)) +
												   ", but this version of tippy reads format " + format);
	}

	if (!marked && numbers().empty() && leveldb.list().empty())
	{
		root.create();
		leveldb.create();
		points_.create();
		point.number = 1;
		point.state = first_state;
		write(point);
	}
	else
	{
		point = choose(backup_start);
		if (!salvage_)
			check_files(point);
		leveldb.create();
		roll_back(point);
	}
	if (!marked)
		outside.write(marker, format + "\n");
	return point;
}

} // namespace tippy

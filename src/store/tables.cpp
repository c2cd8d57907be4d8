/*
 * tables.cpp
 *	  List LevelDB's tables for direct readers.
 *
 * LevelDB tells their levels and bounds only as text:
 *
 *		--- level 1 ---
 *		 NUMBER:SIZE['FIRST' @ SEQUENCE : TYPE .. 'LAST' @ SEQUENCE : TYPE]
 *
 * It writes a byte that is not printable as \xNN, and a backslash as itself, so
 * a rare key is misread.  That only sends some readers to the engine.
 */
#include <algorithm>
#include <sstream>

#include <leveldb/filter_policy.h>

#include "store/point.h"
#include "store/tables.h"

namespace tippy
{

static TippyBound
unescape(const std::string &text)
{
	TippyBound key = {};

	for (size_t i = 0; i < text.size() && key.length < sizeof(key.bytes); i++)
	{
		bool escaped = text.compare(i, 2, "\\x") == 0 && i + 3 < text.size() &&
					   text.find_first_not_of("0123456789abcdef", i + 2) > i + 3;

		key.bytes[key.length++] = escaped ? static_cast<char>(std::stoi(text.substr(i + 2, 2), nullptr, 16)) : text[i];
		i += escaped ? 3 : 0;
	}
	return key;
}

static TippyTable
parse_table(const std::string &line)
{
	size_t first = line.find("['") + 2;
	size_t middle = line.find(" .. '", first);
	size_t last = middle + strlen(" .. '");
	TippyTable table = {};

	table.number = std::stoull(line);
	table.size = std::stoull(line.substr(line.find(':') + 1));
	table.first = unescape(line.substr(first, line.rfind("' @ ", middle) - first));
	table.last = unescape(line.substr(last, line.rfind("' @ ") - last));
	return table;
}

std::vector<TippyTable>
tables_in_use(leveldb::DB *db)
{
	std::vector<TippyTable> tables;
	std::string text;
	uint32_t run = 0;
	int level = -1;

	db->GetProperty("leveldb.sstables", &text);

	std::istringstream lines(text);

	for (std::string line; std::getline(lines, line);)
	{
		bool heading = line.front() == '-';

		/* Only in level 0 do tables overlap. */
		level += heading ? 1 : 0;
		run += heading || level == 0 ? 1 : 0;
		if (!heading)
			tables.emplace_back(parse_table(line)).run = run;
	}
	std::stable_sort(tables.begin(), tables.end(), [](const auto &a, const auto &b) { return a.run > b.run; });
	return tables;
}

} // namespace tippy

bool
tippy_filter_may_match(const char *filter, size_t size, const char *key, size_t key_length)
{
	static const leveldb::FilterPolicy *const policy = tippy::table_options().filter_policy;

	return policy->KeyMayMatch({key, key_length}, {filter, size});
}

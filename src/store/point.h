/*
 * point.h
 *	  Points: the states of LevelDB that the store can return to.
 *
 * LevelDB only ever appends to a file, so a list of files and their lengths
 * names a whole state.  A point is such a list, made durable after the files.
 * No file is removed while the newest point, or a running backup, needs it.
 *
 * Every start rolls LevelDB back to a point and leaves the rest to the WAL.
 * So a crash, a loss of power and a base backup all recover in the same way,
 * whatever became of later writes, and a missing file is always noticed.
 */
#ifndef TIPPY_POINT_H
#define TIPPY_POINT_H

#include <map>

#include <leveldb/options.h>

#include "store/disk.h"

namespace tippy
{

/* The beginning of a file.  Tables have checksums of their own, and none here. */
struct Extent
{
	uint64_t size = 0;
	uint32_t crc = 0;
};

using Extents = std::map<std::string, Extent>;

struct Point
{
	uint64_t number = 0;
	uint64_t position = TIPPY_POSITION_ALL; /* it holds every value logged before this */
	bool in_backup = false;					/* a backup was running when it was made */
	std::string state;						/* the caller's */
	Extents files;
};

/* The store's directory. */
class Points
{
public:
	explicit Points(const TippyEngineOptions &options);

	/* Create the store, or choose a point and roll back to it. */
	Point recover(bool may_create, uint64_t backup_start, const std::string &first_state) const;

	void create() const; /* only the directories */
	Point newest() const;
	void check_files(const Point &point) const;
	void write(const Point &point) const;
	void remove_others(const Point &point) const;

	const Directory root;
	const Directory leveldb;

private:
	std::vector<uint64_t> numbers() const;
	Point read(uint64_t number) const;
	Point choose(uint64_t backup_start) const;
	void roll_back(const Point &point) const;
	Point salvage(uint64_t backup_start, const std::string &first_state) const;
	uint32_t crc(const std::string &bytes) const;

	const Directory points_;
	const TippyEngineOptions options_;
};

/* The options that shape what LevelDB writes. */
leveldb::Options table_options();

/* May be changed before the first call of that.  Readers need not know: each filter describes itself. */
extern int bloom_bits_per_key;

bool is_table(const std::string &name);
bool is_log(const std::string &name);
bool is_manifest(const std::string &name);

} // namespace tippy

#endif /* TIPPY_POINT_H */

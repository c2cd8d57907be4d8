/*
 * files.h
 *	  The environment through which LevelDB reaches its files.
 *
 * It differs from LevelDB's own in five ways:
 *
 * - It knows the length of every file, so that a point can be taken at any time.
 * - It removes no file until told to.
 * - It waits out a full disk, since LevelDB never recovers from a failed write.
 * - It gives the disk its work in small pieces, between which commits can flush the WAL.
 * - It reads with pread() and maps nothing, so memory does not grow with the data.
 */
#ifndef TIPPY_FILES_H
#define TIPPY_FILES_H

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include <leveldb/env.h>

#include "store/point.h"

namespace tippy
{

class Files : public leveldb::EnvWrapper
{
public:
	Files(Directory directory, const TippyEngineOptions &options);

	leveldb::Status NewRandomAccessFile(const std::string &path, leveldb::RandomAccessFile **result) override;
	leveldb::Status NewWritableFile(const std::string &path, leveldb::WritableFile **result) override;
	leveldb::Status GetChildren(const std::string &path, std::vector<std::string> *result) override;
	leveldb::Status RemoveFile(const std::string &path) override;

	/* Until this is called, a full disk is an error. */
	void be_patient();

	/* The failure that a write is waiting out, if any. */
	std::optional<Failure> obstacle();

	/*
	 * The durable state, after syncing the logs if asked to, and the obsolete
	 * files, none of which it needs.  Callers of these two exclude each other.
	 */
	Extents capture(bool sync_logs, std::vector<std::string> *obsolete);
	void discard(const std::vector<std::string> &obsolete);

	/* Changes after each flush and compaction, and is never that of an earlier process. */
	uint64_t generation() const;

	bool has_obsolete();
	void count_bytes(uint64_t *all, uint64_t *obsolete);

	/* The tables in use, the most recently read first. */
	std::vector<std::string> recent_tables(size_t most);

private:
	struct File
	{
		std::atomic<uint64_t> last_read{0};
		Extent written;
		Extent synced;
		bool listed = false; /* a table that was whole when the manifest was last synced */
		bool obsolete = false;
	};
	class Reader;
	class Writer;

	std::string name_of(const std::string &path) const;
	void note_sync(const std::string &name, File *file);
	template <typename Attempt> leveldb::Status persist(Attempt attempt, bool may_wait);

	const Directory directory_;
	const TippyEngineOptions options_;
	std::atomic<bool> patient_{false};
	std::atomic<uint64_t> reads_{0};
	std::atomic<uint64_t> generation_;

	std::mutex mutex_; /* guards what follows, and the plain fields of each File */
	std::map<std::string, std::shared_ptr<File>> files_;
	std::string manifest_;
	std::optional<Failure> obstacle_;
	int waiting_ = 0;
};

} // namespace tippy

#endif /* TIPPY_FILES_H */

/*
 * files.cpp
 *	  The environment through which LevelDB reaches its files.
 */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <tuple>

#include "store/files.h"

using leveldb::Slice;
using leveldb::Status;

namespace tippy
{

/* A flush of the WAL waits for what the disk is doing.  Each of these keeps it busy for less than a millisecond. */
constexpr size_t table_write_size = size_t{256} * 1024;
constexpr off_t truncation_step = off_t{512} * 1024;

constexpr std::chrono::milliseconds disk_full_pause{200};

/* Run an operation that throws, again and again while the disk is full. */
template <typename Attempt>
Status
Files::persist(Attempt attempt, bool may_wait)
{
	Status status;
	bool waited = false;

	for (;;)
	{
		try
		{
			attempt();
			break;
		}
		catch (const Failure &failure)
		{
			if (failure.fault != TIPPY_FAULT_DISK_FULL || !may_wait || !patient_)
			{
				status = Status::IOError(failure.what());
				break;
			}

			std::lock_guard lock(mutex_);

			obstacle_ = failure;
			waiting_ += waited ? 0 : 1;
			waited = true;
		}
		std::this_thread::sleep_for(disk_full_pause);
	}
	if (waited)
	{
		std::lock_guard lock(mutex_);

		if (--waiting_ == 0)
			obstacle_.reset();
	}
	return status;
}

class Files::Reader : public leveldb::RandomAccessFile
{
public:
	Reader(Files *owner, const std::string &path, std::shared_ptr<File> file)
		: owner_(owner), path_(path), descriptor_(path, O_RDONLY), file_(std::move(file))
	{
	}

	Status Read(uint64_t offset, size_t size, Slice *result, char *scratch) const override
	{
		ssize_t count = pread(descriptor_.fd, scratch, size, static_cast<off_t>(offset));

		if (count < 0)
			return Status::IOError(system_failure("read file", path_, errno).what());
		file_->last_read = ++owner_->reads_;
		*result = Slice(scratch, count);
		return Status::OK();
	}

private:
	Files *const owner_;
	const std::string path_;
	const Descriptor descriptor_;
	const std::shared_ptr<File> file_;
};

class Files::Writer : public leveldb::WritableFile
{
public:
	Writer(Files *owner, const std::string &path)
		: owner_(owner), path_(path), name_(owner->name_of(path)), descriptor_(path, O_WRONLY | O_CREAT | O_TRUNC),
		  file_(std::make_shared<File>())
	{
		std::lock_guard lock(owner->mutex_);

		if (is_table(name_) || is_log(name_) || is_manifest(name_))
			owner->files_[name_] = file_;
	}

	Status Append(const Slice &data) override
	{
		pending_.append(data.data(), data.size());
		return Status::OK();
	}

	/* LevelDB flushes after each block of a table, which nobody reads before it is closed. */
	Status Flush() override
	{
		if (!is_table(name_))
			return Close();
		return pending_.size() < table_write_size ? Status::OK() : write_pieces();
	}

	Status Close() override
	{
		return owner_->persist([this] { write_until(written_.size + pending_.size()); }, true);
	}

	Status Sync() override
	{
		Status status = Close();

		if (!status.ok())
			return status;
		if (owner_->options_.sync && fdatasync(descriptor_.fd) != 0)
			return Status::IOError(system_failure("fsync file", path_, errno).what());
		owner_->note_sync(name_, file_.get());
		return status;
	}

private:
	/*
	 * Start whole pieces on their way to the disk, so that Sync() finds little to
	 * do.  That must not wait for them: the kernel reports a failed write only
	 * once, and it is Sync() that has to hear of it.
	 */
	Status write_pieces()
	{
		uint64_t start = written_.size;
		uint64_t size = pending_.size() / table_write_size * table_write_size;
		Status status = owner_->persist([&] { write_until(start + size); }, true);

		if (status.ok() && owner_->options_.sync)
			sync_file_range(descriptor_.fd, static_cast<off_t>(start), static_cast<off_t>(size), SYNC_FILE_RANGE_WRITE);

		/* A session that woke on this core might otherwise wait for the scheduler's next tick. */
		std::this_thread::yield();
		return status;
	}

	void write_until(uint64_t end)
	{
		while (written_.size < end)
		{
			ssize_t count = write(descriptor_.fd, pending_.data(), end - written_.size);

			if (count < 0)
				throw system_failure("write file", path_, errno);
			written_.size += count;
			if (!is_table(name_))
				written_.crc = owner_->options_.crc(written_.crc, pending_.data(), count);
			pending_.erase(0, count);

			std::lock_guard lock(owner_->mutex_);

			file_->written = written_;
		}
	}

	Files *const owner_;
	const std::string path_;
	const std::string name_;
	const Descriptor descriptor_;
	const std::shared_ptr<File> file_;
	std::string pending_;
	Extent written_;
};

/* Of the files that are here already, LevelDB keeps only the tables that its manifest lists. */
Files::Files(Directory directory, const TippyEngineOptions &options)
	: EnvWrapper(leveldb::Env::Default()), directory_(std::move(directory)), options_(options), generation_(NowMicros())
{
	for (const std::string &name : directory_.list())
	{
		auto file = std::make_shared<File>();

		if ((is_table(name) || is_log(name) || is_manifest(name)) && directory_.find(name, &file->synced.size))
		{
			file->written = file->synced;
			files_[name] = file;
		}
	}
}

std::string
Files::name_of(const std::string &path) const
{
	return path.substr(directory_.path().size() + 1);
}

Status
Files::NewRandomAccessFile(const std::string &path, leveldb::RandomAccessFile **result)
{
	std::shared_ptr<File> file;

	{
		std::lock_guard lock(mutex_);
		auto found = files_.find(name_of(path));

		file = found != files_.end() ? found->second : std::make_shared<File>();
	}
	*result = nullptr;
	return persist([&] { *result = new Reader(this, path, file); }, false);
}

/* LevelDB creates a log under the lock that reads need, but survives a failure to. */
Status
Files::NewWritableFile(const std::string &path, leveldb::WritableFile **result)
{
	*result = nullptr;
	return persist([&] { *result = new Writer(this, path); }, !is_log(path));
}

/* LevelDB looks for obsolete files whenever it has put new tables to use. */
Status
Files::GetChildren(const std::string &path, std::vector<std::string> *result)
{
	Status status = target()->GetChildren(path, result);
	std::lock_guard lock(mutex_);
	auto is_obsolete = [this](const std::string &name)
	{
		auto found = files_.find(name);

		return found != files_.end() && found->second->obsolete;
	};

	generation_++;
	result->erase(std::remove_if(result->begin(), result->end(), is_obsolete), result->end());
	return status;
}

Status
Files::RemoveFile(const std::string &path)
{
	std::lock_guard lock(mutex_);
	auto found = files_.find(name_of(path));

	if (found == files_.end())
		return target()->RemoveFile(path);
	found->second->obsolete = true;
	return Status::OK();
}

/*
 * A table enters points only once the manifest has moved past its number.
 * Before that, LevelDB would give the number to another file after a rollback.
 */
void
Files::note_sync(const std::string &name, File *file)
{
	std::lock_guard lock(mutex_);

	file->synced = file->written;
	if (!is_manifest(name))
		return;
	manifest_ = name;
	for (const auto &[other_name, other] : files_)
		other->listed = is_table(other_name) && other->synced.size > 0;
}

void
Files::be_patient()
{
	patient_ = true;
}

std::optional<Failure>
Files::obstacle()
{
	std::lock_guard lock(mutex_);

	return obstacle_;
}

/* A log may be cut in the middle of a record; LevelDB reads that as its end. */
Extents
Files::capture(bool sync_logs, std::vector<std::string> *obsolete)
{
	std::vector<std::pair<std::string, std::shared_ptr<File>>> unsynced;
	Extents extents;

	{
		std::lock_guard lock(mutex_);

		for (const auto &[name, file] : files_)
		{
			if (file->obsolete)
				obsolete->push_back(name);
			else if (is_log(name) && sync_logs && file->written.size > file->synced.size)
			{
				extents[name] = file->written;
				unsynced.emplace_back(name, file);
			}
			else if (is_log(name) || file->listed || name == manifest_)
				extents[name] = file->synced;
		}
	}
	for (const auto &[name, file] : unsynced)
	{
		directory_.sync(name);

		std::lock_guard lock(mutex_);

		file->synced = extents[name];
	}
	directory_.sync();
	return extents;
}

/*
 * An idle backend may hold a table open for ever, which must not keep its space.
 * A hard link may.  The file system may tell the disk of each freed block at once.
 */
static void
empty_if_nameless(const Descriptor &file)
{
	struct stat status;

	if (fstat(file.fd, &status) != 0 || status.st_nlink != 0)
		return;
	for (off_t size = status.st_size; size > 0;)
	{
		size = (size - 1) / truncation_step * truncation_step;
		std::ignore = ftruncate(file.fd, size);
	}
}

void
Files::discard(const std::vector<std::string> &obsolete)
{
	for (const std::string &name : obsolete)
	{
		std::optional<Descriptor> file;

		{
			std::lock_guard lock(mutex_);

			/* LevelDB may have reused the name of a file that a crash left behind. */
			if (!files_.at(name)->obsolete)
				continue;
			if (access(directory_.path(name).c_str(), W_OK) == 0)
				file.emplace(directory_.path(name), O_WRONLY);
			directory_.remove(name);
			files_.erase(name);
		}
		if (file)
			empty_if_nameless(*file);
	}
}

uint64_t
Files::generation() const
{
	return generation_;
}

bool
Files::has_obsolete()
{
	std::lock_guard lock(mutex_);

	return std::any_of(files_.begin(), files_.end(), [](const auto &file) { return file.second->obsolete; });
}

void
Files::count_bytes(uint64_t *all, uint64_t *obsolete)
{
	std::lock_guard lock(mutex_);

	*all = *obsolete = 0;
	for (const auto &[name, file] : files_)
	{
		*all += file->written.size;
		if (file->obsolete)
			*obsolete += file->written.size;
	}
}

std::vector<std::string>
Files::recent_tables(size_t most)
{
	std::vector<std::pair<uint64_t, std::string>> tables;
	std::vector<std::string> names;

	{
		std::lock_guard lock(mutex_);

		for (const auto &[name, file] : files_)
			if (file->listed && !file->obsolete)
				tables.emplace_back(file->last_read, name);
	}
	std::sort(tables.rbegin(), tables.rend());
	tables.resize(std::min(tables.size(), most));
	names.reserve(tables.size());
	for (const auto &table : tables)
		names.push_back(table.second);
	return names;
}

} // namespace tippy

/*
 * disk.cpp
 *	  Failures and plain file operations of the engine.
 */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "store/disk.h"

namespace tippy
{

/* Base backups skip files of this name, which is PostgreSQL's for temporary ones. */
static const char *const scratch_name = "pgsql_tmp";

Failure
system_failure(const char *action, const std::string &path, int error)
{
	TippyFault fault = is_out_of_space(error) ? TIPPY_FAULT_DISK_FULL : TIPPY_FAULT_IO;

	return {fault, std::string("could not ") + action + " \"" + path + "\": " + std::generic_category().message(error)};
}

bool
is_out_of_space(int error)
{
	return error == ENOSPC || error == EDQUOT;
}

bool
ends_with(const std::string &name, const char *suffix)
{
	size_t length = strlen(suffix);

	return name.size() >= length && name.compare(name.size() - length, length, suffix) == 0;
}

/* The server's umask narrows the mode to that of the data directory. */
Descriptor::Descriptor(const std::string &path, int flags) : fd(open(path.c_str(), flags | O_CLOEXEC, 0666))
{
	if (fd < 0)
		throw system_failure("open file", path, errno);
}

Descriptor::~Descriptor()
{
	close(fd);
}

Directory::Directory(std::string path, bool durable) : path_(std::move(path)), durable_(durable)
{
}

const std::string &
Directory::path() const
{
	return path_;
}

std::string
Directory::path(const std::string &name) const
{
	return path_ + "/" + name;
}

Directory
Directory::child(const char *name) const
{
	return {path(name), durable_};
}

void
Directory::create() const
{
	if (mkdir(path_.c_str(), 0777) == 0)
		sync("..");
	else if (errno != EEXIST)
		throw system_failure("create directory", path_, errno);
}

std::vector<std::string>
Directory::list() const
{
	std::vector<std::string> names;
	std::error_code error;

	for (std::filesystem::directory_iterator it(path_, error), end; it != end; it.increment(error))
		names.push_back(it->path().filename());
	if (error && error.value() != ENOENT)
		throw system_failure("read directory", path_, error.value());
	return names;
}

bool
Directory::find(const std::string &name, uint64_t *size) const
{
	std::string file = path(name);
	struct stat status;

	if (stat(file.c_str(), &status) != 0)
	{
		if (errno != ENOENT)
			throw system_failure("stat file", file, errno);
		return false;
	}
	*size = status.st_size;
	return S_ISREG(status.st_mode);
}

std::string
Directory::read(const std::string &name) const
{
	std::string source = path(name);
	Descriptor file(source, O_RDONLY);
	std::string contents;
	char block[8192];
	ssize_t count;

	while ((count = ::read(file.fd, block, sizeof(block))) > 0)
		contents.append(block, count);
	if (count < 0)
		throw system_failure("read file", source, errno);
	return contents;
}

void
Directory::write(const std::string &name, const std::string &contents) const
{
	std::string scratch = path(scratch_name);
	std::string target = path(name);
	Descriptor file(scratch, O_WRONLY | O_CREAT | O_TRUNC);

	for (size_t done = 0; done < contents.size();)
	{
		ssize_t count = ::write(file.fd, contents.data() + done, contents.size() - done);

		if (count < 0)
			throw system_failure("write file", target, errno);
		done += count;
	}
	if (durable_ && fsync(file.fd) != 0)
		throw system_failure("fsync file", target, errno);
	if (rename(scratch.c_str(), target.c_str()) != 0)
		throw system_failure("create file", target, errno);
	sync();
}

void
Directory::truncate(const std::string &name, uint64_t size) const
{
	std::string file = path(name);

	if (::truncate(file.c_str(), static_cast<off_t>(size)) != 0)
		throw system_failure("truncate file", file, errno);
}

void
Directory::remove(const std::string &name) const
{
	std::string file = path(name);

	if (unlink(file.c_str()) != 0 && errno != ENOENT)
		throw system_failure("remove file", file, errno);
}

void
Directory::sync(const std::string &name) const
{
	if (!durable_)
		return;

	std::string target = path(name);
	Descriptor file(target, O_RDONLY);

	/* The kernel may have dropped the pages, so this is no disk that is merely full. */
	if (fsync(file.fd) != 0)
		throw Failure(TIPPY_FAULT_IO, system_failure("fsync file", target, errno).what());
}

} // namespace tippy

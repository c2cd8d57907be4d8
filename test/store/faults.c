/*
 * faults.c
 *	  A library to preload into a server under test, to watch and disturb its disk and clock.
 *
 * TIPPY_FAULTS names a directory that holds:
 *
 *		journal		written here: what has been created and synced, a line each
 *		pieces		written here: what has been sent ahead to the disk, or cut off a file
 *		full		while it exists, writes to the store fail with ENOSPC
 *		broken		while it exists, syncs of the store fail with EIO
 *		stuck		while it exists, syncs of the store wait
 *
 * TIPPY_CLOCK_SHIFT is added to the wall clock, in seconds.
 */
#define _GNU_SOURCE

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name)) dlsym(RTLD_NEXT, #name))

static void
control_path(char *path, const char *name)
{
	snprintf(path, PATH_MAX, "%s/%s", getenv("TIPPY_FAULTS"), name);
}

static bool
is_on(const char *fault)
{
	char path[PATH_MAX];

	control_path(path, fault);
	return access(path, F_OK) == 0;
}

/* Finds the file's path, and says whether it belongs to the store. */
static bool
in_store(int fd, char *path)
{
	char link[64];
	ssize_t length;

	snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	length = readlink(link, path, PATH_MAX - 1);
	path[length < 0 ? 0 : length] = '\0';
	return strstr(path, "/tippy/leveldb") != NULL || strstr(path, "/tippy/points") != NULL;
}

static void
note(const char *file, const char *line)
{
	char path[PATH_MAX];
	int fd;

	control_path(path, file);
	fd = REAL(open)(path, O_WRONLY | O_APPEND | O_CREAT, 0666);
	if (fd < 0 || REAL(write)(fd, line, strlen(line)) < 0)
		abort();
	close(fd);
}

int
open(const char *name, int flags, ...)
{
	char path[PATH_MAX];
	struct stat status;
	va_list arguments;
	int fd;

	va_start(arguments, flags);
	fd = REAL(open)(name, flags, (flags & O_CREAT) ? va_arg(arguments, int) : 0);
	va_end(arguments);
	if (fd >= 0 && (flags & O_TRUNC) && in_store(fd, path) && fstat(fd, &status) == 0)
	{
		snprintf(path, sizeof(path), "create - %lu 0\n", (unsigned long) status.st_ino);
		note("journal", path);
	}
	return fd;
}

/* A disk that fills takes a part of a write before it refuses the rest. */
ssize_t
write(int fd, const void *data, size_t size)
{
	static __thread bool took_part;
	int saved_errno = errno;
	char path[PATH_MAX];

	if (!is_on("full") || !in_store(fd, path))
	{
		took_part = false;
		errno = saved_errno;
		return REAL(write)(fd, data, size);
	}
	if (!took_part && size > 1)
	{
		took_part = true;
		return REAL(write)(fd, data, size / 2);
	}
	errno = ENOSPC;
	return -1;
}

/* A sync promises only what was there when it began.  The journal stands in for the disk. */
static int
sync_file(int fd)
{
	char path[PATH_MAX];
	bool store = in_store(fd, path);
	struct stat status;
	char *line;
	size_t length;
	FILE *out;

	if (fstat(fd, &status) != 0)
		return -1;
	if (store && is_on("broken"))
	{
		errno = EIO;
		return -1;
	}

	out = open_memstream(&line, &length);
	fprintf(out, "sync %s %lu %ld", path, (unsigned long) status.st_ino, (long) status.st_size);
	if (store && S_ISDIR(status.st_mode))
	{
		DIR *directory = opendir(path);

		for (struct dirent *entry; (entry = readdir(directory)) != NULL;)
			fprintf(out, " %s", entry->d_name);
		closedir(directory);
	}
	fputc('\n', out);
	fclose(out);

	while (store && is_on("stuck"))
		usleep(1000);
	note("journal", line);
	free(line);
	return 0;
}

int
fsync(int fd)
{
	return sync_file(fd);
}

int
fdatasync(int fd)
{
	return sync_file(fd);
}

static void
note_piece(const char *action, int fd, off_t size)
{
	char path[PATH_MAX];
	char line[PATH_MAX + 64];

	if (!in_store(fd, path))
		return;
	snprintf(line, sizeof(line), "%s %ld %s\n", action, (long) size, strrchr(path, '/') + 1);
	note("pieces", line);
}

int
sync_file_range(int fd, off64_t offset, off64_t size, unsigned int flags)
{
	note_piece(flags == SYNC_FILE_RANGE_WRITE ? "send" : "wait", fd, size);
	return 0;
}

int
ftruncate(int fd, off_t size)
{
	struct stat status;

	if (fstat(fd, &status) == 0)
		note_piece("cut", fd, status.st_size - size);
	return REAL(ftruncate)(fd, size);
}

int
gettimeofday(struct timeval *now, void *zone)
{
	const char *shift = getenv("TIPPY_CLOCK_SHIFT");
	int result = REAL(gettimeofday)(now, zone);

	if (shift != NULL)
		now->tv_sec += atol(shift);
	return result;
}

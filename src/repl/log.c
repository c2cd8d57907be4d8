/*
 * log.c
 *	  Write, read and trim the files of a log.
 *
 * A log is a directory, tippy_log/<database>/out or .../from_<node id>, with a
 * control file and segments.  A segment holds whole entries, and is named for
 * the position that they come after.  Only the last segment may be unsynced or
 * end within an entry.  One process appends; others read complete entries,
 * and learn from shared memory how far those go.
 *
 * Syncing a file that has grown costs a write of its metadata too.  So the last
 * segment of a log that is synced in small steps has zeros ahead of its end.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "miscadmin.h"
#include "nodes/pg_list.h"

#include "common/waits.h"
#include "repl/state.h"

#define ROOT "tippy_log"
#define SEGMENT_NAME_LENGTH 16
#define MAX_SEGMENT_SIZE (4 * 1024 * 1024)
#define MAX_CONTROL_SIZE 512
#define FIRST_READ 2048 /* most frames are shorter */
#define ZEROS_AHEAD (256 * 1024)
#define SMALL_STEP (16 * 1024)

typedef struct Path
{
	char text[96];
} Path;

typedef struct Segment
{
	XLogRecPtr base;
	uint64 size;
} Segment;

static Path
log_path(TippyNodeId log, const char *suffix)
{
	Path path;

	if (log == TIPPY_OUTGOING)
		snprintf(path.text, sizeof(path), ROOT "/%u/out%s", MyDatabaseId, suffix);
	else
		snprintf(path.text, sizeof(path), ROOT "/%u/from_%d%s", MyDatabaseId, log, suffix);
	return path;
}

static Path
segment_path(TippyNodeId log, XLogRecPtr base)
{
	char name[SEGMENT_NAME_LENGTH + 2];

	snprintf(name, sizeof(name), "/%08X%08X", LSN_FORMAT_ARGS(base));
	return log_path(log, name);
}

static void
file_error(const char *action, const char *path)
{
	ereport(ERROR, (errcode_for_file_access(), errmsg("could not %s \"%s\": %m", action, path)));
}

static uint64
size_bound(void)
{
	return (uint64) tippy_max_log_size * 1024;
}

static off_t
segment_limit(void)
{
	return (off_t) Min(MAX_SEGMENT_SIZE, size_bound() / 4);
}

static int
compare_segments(const ListCell *a, const ListCell *b)
{
	XLogRecPtr left = ((Segment *) lfirst(a))->base;
	XLogRecPtr right = ((Segment *) lfirst(b))->base;

	return (left > right) - (left < right);
}

/* A log's segments, oldest first.  Free them with list_free_deep(). */
static List *
list_segments(TippyNodeId log)
{
	Path path = log_path(log, "");
	DIR *directory = AllocateDir(path.text);
	List *segments = NIL;
	struct dirent *file;

	if (directory == NULL && errno == ENOENT)
		return NIL;

	while ((file = ReadDir(directory, path.text)) != NULL)
	{
		struct stat status;
		Segment *segment;
		XLogRecPtr base;

		if (strlen(file->d_name) != SEGMENT_NAME_LENGTH ||
			strspn(file->d_name, "0123456789ABCDEF") != SEGMENT_NAME_LENGTH)
			continue;
		base = strtou64(file->d_name, NULL, 16);
		if (stat(segment_path(log, base).text, &status) != 0)
		{
			if (errno != ENOENT)
				file_error("stat file", segment_path(log, base).text);
			continue;
		}
		segment = palloc(sizeof(Segment));
		*segment = (Segment){base, status.st_size};
		segments = lappend(segments, segment);
	}
	FreeDir(directory);
	list_sort(segments, compare_segments);
	return segments;
}

static void
make_directory(const char *path, const char *parent)
{
	if (MakePGDirectory(path) == 0)
		fsync_fname(parent, true);
	else if (errno != EEXIST)
		file_error("create directory", path);
}

static void
make_log_directory(TippyNodeId log)
{
	Path database;

	snprintf(database.text, sizeof(database), ROOT "/%u", MyDatabaseId);
	make_directory(ROOT, ".");
	make_directory(database.text, ROOT);
	make_directory(log_path(log, "").text, database.text);
}

static void
write_at(File file, const char *bytes, int length, off_t offset)
{
	errno = 0;
	if (FileWrite(file, unconstify(char *, bytes), length, offset, tippy_wait_event(TIPPY_WAIT_LOG_FILE)) != length)
	{
		if (errno == 0)
			errno = ENOSPC;
		file_error("write to file", FilePathName(file));
	}
}

static int
read_at(File file, char *bytes, int length, off_t offset)
{
	int count = length == 0 ? 0 : (int) FileRead(file, bytes, length, offset, tippy_wait_event(TIPPY_WAIT_LOG_FILE));

	if (count < 0)
		file_error("read file", FilePathName(file));
	return count;
}

static void
close_file(File *file)
{
	if (*file > 0)
		FileClose(*file);
	*file = 0;
}

/* Returns false, with "control" zeroed, if the file is missing or damaged. */
bool
tippy_log_read_control(TippyNodeId log, TippyLogControl *control)
{
	Path path = log_path(log, "/control");
	File file = PathNameOpenFile(path.text, O_RDONLY | PG_BINARY);
	char bytes[MAX_CONTROL_SIZE];
	StringInfoData in = {.data = bytes};

	memset(control, 0, sizeof(*control));
	if (file < 0)
	{
		if (errno != ENOENT)
			file_error("open file", path.text);
		return false;
	}
	in.len = read_at(file, bytes, sizeof(bytes), 0);
	FileClose(file);

	if (tippy_control_decode(control, &in, path.text))
		return true;
	ereport(WARNING, (errcode(ERRCODE_DATA_CORRUPTED), errmsg("file \"%s\" is damaged", path.text),
					  errdetail("The copies that depend on it will be rebuilt.")));
	return false;
}

/* Replace the control file, atomically and durably. */
void
tippy_log_write_control(TippyNodeId log, const TippyLogControl *control)
{
	Path temporary = log_path(log, "/control.new");
	StringInfoData out;
	File file;

	initStringInfo(&out);
	tippy_control_encode(control, &out);

	make_log_directory(log);
	file = PathNameOpenFile(temporary.text, O_WRONLY | O_CREAT | O_TRUNC | PG_BINARY);
	if (file < 0)
		file_error("create file", temporary.text);
	write_at(file, out.data, out.len, 0);
	FileClose(file);
	durable_rename(temporary.text, log_path(log, "/control").text, ERROR);
	pfree(out.data);
}

static void
open_segment(TippyLogWriter *writer, TippyNodeId log, XLogRecPtr base, int flags)
{
	Path path = segment_path(log, base);

	close_file(&writer->file);
	*writer = (TippyLogWriter){.log = log, .segment = base, .last = base};
	writer->file = PathNameOpenFile(path.text, O_RDWR | PG_BINARY | flags);
	if (writer->file < 0)
		file_error("open file", path.text);
}

static void
sync_segment(TippyLogWriter *writer)
{
	int descriptor = FileGetRawDesc(writer->file);

	/* PostgreSQL may have closed the descriptor to make room. */
	if ((descriptor >= 0 ? pg_fdatasync(descriptor) : FileSync(writer->file, tippy_wait_event(TIPPY_WAIT_LOG_FILE))) !=
		0)
		ereport(data_sync_elevel(ERROR),
				(errcode_for_file_access(), errmsg("could not fsync file \"%s\": %m", FilePathName(writer->file))));
	writer->synced = writer->size;
}

/* Remove all that follows the writer's end, and make the rest durable. */
static void
cut_segment(TippyLogWriter *writer)
{
	if (FileTruncate(writer->file, writer->size, tippy_wait_event(TIPPY_WAIT_LOG_FILE)) != 0)
		file_error("truncate file", FilePathName(writer->file));
	writer->zeroed = 0;
	sync_segment(writer);
}

/* A page at a time, since the kernel writes back in the units that it was given. */
static void
write_zeros_ahead(TippyLogWriter *writer)
{
	static const char zeros[4096];

	for (writer->zeroed = writer->size; writer->zeroed < Min(writer->size + ZEROS_AHEAD, segment_limit());)
	{
		int length = (int) (sizeof(zeros) - writer->zeroed % sizeof(zeros));

		write_at(writer->file, zeros, length, writer->zeroed);
		writer->zeroed += length;
	}
}

/* Begin a segment for the entries after "base".  The writer is zeroed or has been used. */
void
tippy_log_create(TippyLogWriter *writer, TippyNodeId log, XLogRecPtr base)
{
	make_log_directory(log);
	open_segment(writer, log, base, O_CREAT | O_TRUNC);
	fsync_fname(log_path(log, "").text, true);
}

/*
 * Open a log for appending, after its last complete entry; what follows that is
 * cut off, and the rest is made durable.  Returns false if it has no segment.
 */
bool
tippy_log_recover(TippyLogWriter *writer, TippyNodeId log)
{
	List *segments = list_segments(log);
	char *buffer;
	off_t offset = 0;
	uint32 part = 0;
	TippyFrame frame;

	if (segments == NIL)
		return false;
	open_segment(writer, log, ((Segment *) llast(segments))->base, 0);
	list_free_deep(segments);

	buffer = palloc(TIPPY_FRAME_HEADER + TIPPY_FRAME_PAYLOAD);
	while (read_at(writer->file, buffer, TIPPY_FRAME_HEADER, offset) == TIPPY_FRAME_HEADER &&
		   tippy_frame_parse_header(&frame, buffer) && frame.part == part && frame.position > writer->last &&
		   read_at(writer->file, buffer + TIPPY_FRAME_HEADER, (int) frame.length, offset + TIPPY_FRAME_HEADER) ==
			   (int) frame.length &&
		   tippy_frame_verify(&frame))
	{
		offset += TippyFrameSize(&frame);
		part++;
		if (frame.flags & TIPPY_FRAME_LAST)
		{
			writer->size = offset;
			writer->last = frame.position;
			part = 0;
		}
		CHECK_FOR_INTERRUPTS();
	}
	pfree(buffer);

	cut_segment(writer);
	fsync_fname(log_path(log, "").text, true);
	return true;
}

/*
 * Returns true if the frame completed a segment.  After an error the writer is
 * of no use until the log has been recovered.
 */
bool
tippy_log_append(TippyLogWriter *writer, const TippyFrame *frame)
{
	write_at(writer->file, frame->bytes, (int) TippyFrameSize(frame), writer->size);
	writer->size += TippyFrameSize(frame);
	writer->next_part = frame->part + 1;
	if (!(frame->flags & TIPPY_FRAME_LAST))
		return false;

	writer->last = frame->position;
	writer->next_part = 0;
	if (writer->size < segment_limit() && !(frame->flags & TIPPY_FRAME_WHOLE))
		return false;

	cut_segment(writer);
	tippy_log_create(writer, writer->log, writer->last);
	return true;
}

void
tippy_log_sync(TippyLogWriter *writer)
{
	if (writer->synced == writer->size)
		return;
	if (writer->log != TIPPY_OUTGOING && enableFsync && writer->size >= writer->zeroed &&
		writer->size - writer->synced < SMALL_STEP)
		write_zeros_ahead(writer);
	sync_segment(writer);
}

void
tippy_log_close(TippyLogWriter *writer)
{
	close_file(&writer->file);
}

/* Prepare to read the entries past a position.  The buffer is in the current context. */
void
tippy_log_begin_read(TippyLogReader *reader, TippyNodeId log, XLogRecPtr after)
{
	*reader = (TippyLogReader){.log = log, .position = after};
	reader->buffer = palloc(TIPPY_FRAME_HEADER + TIPPY_FRAME_PAYLOAD);
}

static bool
read_failed(TippyLogReader *reader, bool damaged)
{
	if (damaged)
		reader->problem =
			psprintf("file \"%s\" is damaged at offset %lld", FilePathName(reader->file), (long long) reader->offset);
	else
		reader->problem = psprintf("the log no longer holds what follows %X/%X", LSN_FORMAT_ARGS(reader->position));
	return false;
}

/* Go straight to where the next entry is known to be stored. */
bool
tippy_log_seek(TippyLogReader *reader, XLogRecPtr segment, off_t offset)
{
	close_file(&reader->file);
	reader->file = PathNameOpenFile(segment_path(reader->log, segment).text, O_RDONLY | PG_BINARY);
	if (reader->file < 0 && errno != ENOENT)
		file_error("open file", segment_path(reader->log, segment).text);
	reader->segment = segment;
	reader->offset = offset;
	return reader->file > 0 || read_failed(reader, false);
}

/* Move on to the segment that holds the next entry. */
static bool
find_segment(TippyLogReader *reader)
{
	List *segments = list_segments(reader->log);
	XLogRecPtr base = InvalidXLogRecPtr;
	bool found = false;
	ListCell *cell;

	foreach (cell, segments)
	{
		Segment *segment = lfirst(cell);

		if (segment->base > reader->position)
			break;
		base = segment->base;
		found = true;
	}
	list_free_deep(segments);

	if (!found || (reader->file > 0 && base <= reader->segment))
		return read_failed(reader, found);
	return tippy_log_seek(reader, base, 0);
}

/*
 * Read the next frame, which is valid until the next call.  The caller knows
 * that a complete entry lies past reader->position.  Returns false, with
 * reader->problem set, if that has been trimmed away or is damaged.
 */
bool
tippy_log_read(TippyLogReader *reader, TippyFrame *frame)
{
	int count;
	int rest;

	for (;;)
	{
		count = reader->file > 0 ? read_at(reader->file, reader->buffer, FIRST_READ, reader->offset) : 0;
		if (count == 0 && reader->next_part == 0)
		{
			if (!find_segment(reader))
				return false;
		}
		else if (count < TIPPY_FRAME_HEADER || !tippy_frame_parse_header(frame, reader->buffer))
			return read_failed(reader, true);
		else if (frame->position <= reader->position)
			reader->offset += TippyFrameSize(frame);
		else
			break;
		CHECK_FOR_INTERRUPTS();
	}

	rest = Max((int) TippyFrameSize(frame) - count, 0);
	if (read_at(reader->file, reader->buffer + count, rest, reader->offset + count) != rest ||
		!tippy_frame_verify(frame) || frame->part != reader->next_part || frame->previous > reader->position)
		return read_failed(reader, true);

	reader->offset += TippyFrameSize(frame);
	reader->next_part++;
	if (frame->flags & TIPPY_FRAME_LAST)
	{
		reader->position = frame->position;
		reader->next_part = 0;
	}
	return true;
}

/* Go back to where a copy of the reader was made, within the same entry. */
void
tippy_log_rewind(TippyLogReader *reader, const TippyLogReader *mark)
{
	Assert(reader->segment == mark->segment);
	*reader = *mark;
}

/* Call after a successful read. */
uint64
tippy_log_unread_bytes(const TippyLogReader *reader)
{
	List *segments = list_segments(reader->log);
	uint64 bytes = 0;
	ListCell *cell;

	foreach (cell, segments)
	{
		Segment *segment = lfirst(cell);

		if (segment->base > reader->segment)
			bytes += segment->size;
		else if (segment->base == reader->segment)
			bytes += segment->size - reader->offset;
	}
	list_free_deep(segments);
	return bytes;
}

void
tippy_log_end_read(TippyLogReader *reader)
{
	close_file(&reader->file);
	if (reader->buffer != NULL)
		pfree(reader->buffer);
	reader->buffer = NULL;
}

/* The position that the oldest entry comes after. */
XLogRecPtr
tippy_log_first(TippyNodeId log)
{
	List *segments = list_segments(log);
	XLogRecPtr first = segments != NIL ? ((Segment *) linitial(segments))->base : InvalidXLogRecPtr;

	list_free_deep(segments);
	return first;
}

/* Is this the position of an entry?  The log may be damaged there, or no longer go back so far. */
bool
tippy_log_has_entry(TippyNodeId log, XLogRecPtr position, XLogRecPtr last, bool if_unreadable)
{
	TippyLogReader reader;
	TippyFrame frame;
	bool found;

	if (position >= last)
		return position == last;

	tippy_log_begin_read(&reader, log, position);
	found = tippy_log_read(&reader, &frame) ? frame.previous == position : if_unreadable;
	tippy_log_end_read(&reader);
	return found;
}

/* Does more than tippy.max_log_size follow a position?  The largest segment may be one transaction, and is let off. */
bool
tippy_log_is_overfull(TippyNodeId log, XLogRecPtr after)
{
	List *segments = list_segments(log);
	uint64 total = 0;
	uint64 largest = 0;
	ListCell *cell;

	foreach (cell, segments)
	{
		Segment *segment = lfirst(cell);

		if (segment->base <= after)
			continue;
		total += segment->size;
		largest = Max(largest, segment->size);
	}
	list_free_deep(segments);
	return total - largest > size_bound();
}

static void
remove_segment(TippyNodeId log, XLogRecPtr base)
{
	Path path = segment_path(log, base);

	if (unlink(path.text) != 0 && errno != ENOENT)
		file_error("remove file", path.text);
}

/*
 * Remove the segments that hold nothing past "needed", and those that have
 * tippy.max_log_size behind them, but none that holds anything past "must_keep".
 * A segment's own size does not count, so that a transaction larger than the
 * bound still reaches the followers.
 */
void
tippy_log_trim(TippyNodeId log, XLogRecPtr needed, XLogRecPtr must_keep)
{
	List *segments = list_segments(log);
	uint64 behind = 0;
	ListCell *cell;

	foreach (cell, segments)
		behind += ((Segment *) lfirst(cell))->size;

	for (int i = 0; i + 1 < list_length(segments); i++)
	{
		Segment *segment = list_nth(segments, i);
		XLogRecPtr end = ((Segment *) list_nth(segments, i + 1))->base;

		behind -= segment->size;
		if (end > must_keep || (end > needed && behind <= size_bound()))
			break;
		remove_segment(log, segment->base);
	}
	list_free_deep(segments);
}

void
tippy_log_remove_segments(TippyNodeId log)
{
	List *segments = list_segments(log);
	ListCell *cell;

	foreach (cell, segments)
		remove_segment(log, ((Segment *) lfirst(cell))->base);
	if (segments != NIL)
		fsync_fname(log_path(log, "").text, true);
	list_free_deep(segments);
}

bool
tippy_log_exists(TippyNodeId log)
{
	return access(log_path(log, "").text, F_OK) == 0;
}

void
tippy_log_remove(TippyNodeId log)
{
	if (tippy_log_exists(log))
		(void) rmtree(log_path(log, "").text, true);
}

void
tippy_log_remove_database(Oid database)
{
	Path path;

	snprintf(path.text, sizeof(path), ROOT "/%u", database);
	if (access(path.text, F_OK) == 0)
		(void) rmtree(path.text, true);
}

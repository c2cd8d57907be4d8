/*
 * frame.c
 *	  The formats of a log's frames and of its control file.
 *
 * Integers are big-endian.  A frame is the same on disk and on the network:
 *
 *		u32 CRC-32C of all that follows
 *		u8 version, u8 flags, u16 zero
 *		u32 length of the payload, u32 part
 *		u64 position, u64 previous position, u64 settled position, i64 commit time
 *		payload: the next piece of the entry's operations (see entry.h)
 *
 * The control file:
 *
 *		u32 magic, u32 version
 *		u64 epoch, system, birth, durable, confirmed, settled, snapshot, repaired, revision
 *		u8 state
 *		u32 CRC-32C of all before
 */
#include "postgres.h"

#include "libpq/pqformat.h"

#include "common/crc.h"
#include "repl/log.h"

#define CONTROL_MAGIC 0x54504C47 /* "TPLG" */
#define CRC_SIZE ((int) sizeof(uint32))

static uint32
load_uint32(const char *bytes)
{
	uint32 value;

	memcpy(&value, bytes, sizeof(value));
	return pg_ntoh32(value);
}

/* Write the header in front of a payload that is in place in "bytes". */
void
tippy_frame_seal(TippyFrame *frame, char *bytes)
{
	StringInfoData header = {.data = bytes, .len = CRC_SIZE, .maxlen = TIPPY_FRAME_HEADER};

	pq_writeint8(&header, TIPPY_LOG_VERSION);
	pq_writeint8(&header, frame->flags);
	pq_writeint16(&header, 0);
	pq_writeint32(&header, frame->length);
	pq_writeint32(&header, frame->part);
	pq_writeint64(&header, frame->position);
	pq_writeint64(&header, frame->previous);
	pq_writeint64(&header, frame->settled);
	pq_writeint64(&header, frame->commit_time);
	Assert(header.len == TIPPY_FRAME_HEADER);

	header.len = 0;
	pq_writeint32(&header, tippy_crc(bytes + CRC_SIZE, TippyFrameSize(frame) - CRC_SIZE));
	frame->bytes = bytes;
}

/* Returns false if these TIPPY_FRAME_HEADER bytes cannot be a header. */
bool
tippy_frame_parse_header(TippyFrame *frame, const char *bytes)
{
	StringInfoData header = {.data = unconstify(char *, bytes), .len = TIPPY_FRAME_HEADER, .cursor = CRC_SIZE};
	int version = pq_getmsgbyte(&header);

	frame->flags = pq_getmsgbyte(&header);
	(void) pq_getmsgint(&header, 2);
	frame->length = pq_getmsgint(&header, 4);
	frame->part = pq_getmsgint(&header, 4);
	frame->position = pq_getmsgint64(&header);
	frame->previous = pq_getmsgint64(&header);
	frame->settled = pq_getmsgint64(&header);
	frame->commit_time = pq_getmsgint64(&header);
	frame->bytes = bytes;

	return version == TIPPY_LOG_VERSION && frame->length <= TIPPY_FRAME_PAYLOAD && frame->previous < frame->position;
}

/* Check a frame whose payload now follows its header. */
bool
tippy_frame_verify(const TippyFrame *frame)
{
	return load_uint32(frame->bytes) == tippy_crc(frame->bytes + CRC_SIZE, TippyFrameSize(frame) - CRC_SIZE);
}

/* Returns false unless the bytes begin with a whole, sound frame. */
bool
tippy_frame_parse(TippyFrame *frame, const char *bytes, size_t available)
{
	return available >= TIPPY_FRAME_HEADER && tippy_frame_parse_header(frame, bytes) &&
		   TippyFrameSize(frame) <= available && tippy_frame_verify(frame);
}

void
tippy_control_encode(const TippyLogControl *control, StringInfo out)
{
	pq_sendint32(out, CONTROL_MAGIC);
	pq_sendint32(out, TIPPY_LOG_VERSION);
	pq_sendint64(out, control->epoch);
	pq_sendint64(out, control->system);
	pq_sendint64(out, control->birth);
	pq_sendint64(out, control->durable);
	pq_sendint64(out, control->confirmed);
	pq_sendint64(out, control->settled);
	pq_sendint64(out, control->snapshot);
	pq_sendint64(out, control->repaired);
	pq_sendint64(out, control->revision);
	pq_sendbyte(out, control->state);
	pq_sendint32(out, tippy_crc(out->data, out->len));
}

/* Returns false if the file is damaged; raises if it is of another version. */
bool
tippy_control_decode(TippyLogControl *control, StringInfo in, const char *path)
{
	uint32 version;

	if (in->len < 3 * CRC_SIZE ||
		load_uint32(in->data + in->len - CRC_SIZE) != tippy_crc(in->data, in->len - CRC_SIZE) ||
		pq_getmsgint(in, 4) != CONTROL_MAGIC)
		return false;

	version = pq_getmsgint(in, 4);
	if (version != TIPPY_LOG_VERSION)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("file \"%s\" has format version %u, but this tippy reads version %d", path, version,
							   TIPPY_LOG_VERSION),
						errhint("Install the version of tippy that wrote it.")));

	control->epoch = pq_getmsgint64(in);
	control->system = pq_getmsgint64(in);
	control->birth = pq_getmsgint64(in);
	control->durable = pq_getmsgint64(in);
	control->confirmed = pq_getmsgint64(in);
	control->settled = pq_getmsgint64(in);
	control->snapshot = pq_getmsgint64(in);
	control->repaired = pq_getmsgint64(in);
	control->revision = pq_getmsgint64(in);
	control->state = pq_getmsgbyte(in);
	return true;
}

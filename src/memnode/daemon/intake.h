/*
 * intake.h
 *	  Apply the batches of a store's one writer in order, and make its points.
 *
 * Each has a thread, so that neither a stall of LevelDB nor an fsync keeps the
 * writer's session from saying that the node is alive.
 */
#ifndef TIPPY_MEMNODE_INTAKE_H
#define TIPPY_MEMNODE_INTAKE_H

#include <condition_variable>
#include <deque>

#include "memnode/daemon/daemon.h"
#include "store/point.h"

namespace tippy::memnode
{

struct Writer
{
	explicit Writer(const Socket *socket) : socket(socket)
	{
	}

	const Socket *const socket;
	Bell bell; /* rung when there is progress to report */
	std::atomic<Clock::time_point> heard{Clock::now()};
};

/* The state that the next point saves; for TippyEngineOptions. */
void set_state(const std::string &state);
size_t save_state(char *to);

class Intake
{
public:
	/* Starts threads that run until the process ends. */
	Intake(TippyEngine *engine, Points points);

	/* A new writer displaces the last, and sends again whatever is not in a point. */
	void attach(Writer *writer);
	void detach(const Writer *writer);

	/* When the writer last spoke, if there is one. */
	std::optional<Clock::time_point> heard();

	void push(const Writer *writer, Batch batch);
	Progress progress();
	void announce();

private:
	using Lock = std::unique_lock<std::mutex>;

	/* All that begins anew with each writer. */
	struct Stream
	{
		Writer *writer = nullptr;
		std::deque<std::shared_ptr<Batch>> batches; /* the first until it has been applied */
		uint64_t received = 0;
		uint64_t applied = 0;
		uint64_t durable = 0;
		uint64_t wanted_durable = 0;
		uint64_t position = TIPPY_POSITION_SAME;
	};

	void ring() const;
	void run_applier();
	void run_keeper();

	TippyEngine *const engine_;
	const Points points_;

	std::mutex mutex_; /* guards what follows */
	std::condition_variable arrived_;
	std::condition_variable point_wanted_;
	Stream stream_;
	uint64_t streams_ = 0;
	uint64_t point_ = 0;
	bool write_failed_ = false;
	bool point_failed_ = false;
};

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_INTAKE_H */

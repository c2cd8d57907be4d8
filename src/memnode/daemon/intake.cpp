/*
 * intake.cpp
 *	  Apply the batches of a store's one writer in order, and make its points.
 */
#include <thread>

#include "memnode/daemon/intake.h"

namespace tippy::memnode
{

constexpr Milliseconds retry_pause{200};
constexpr Milliseconds release_interval{500};

static std::mutex state_mutex;
static std::string latest_state;

void
set_state(const std::string &state)
{
	std::lock_guard lock(state_mutex);

	latest_state = state;
}

size_t
save_state(char *to)
{
	std::lock_guard lock(state_mutex);

	return latest_state.copy(to, TIPPY_ENGINE_STATE_MAX);
}

Intake::Intake(TippyEngine *engine, Points points) : engine_(engine), points_(std::move(points))
{
	std::thread(&Intake::run_applier, this).detach();
	std::thread(&Intake::run_keeper, this).detach();
}

void
Intake::attach(Writer *writer)
{
	Lock lock(mutex_);

	if (stream_.writer != nullptr)
		stream_.writer->socket->cut();
	stream_ = Stream();
	stream_.writer = writer;
	streams_++;
}

void
Intake::detach(const Writer *writer)
{
	Lock lock(mutex_);

	if (stream_.writer == writer)
		stream_.writer = nullptr;
}

std::optional<Clock::time_point>
Intake::heard()
{
	Lock lock(mutex_);

	return stream_.writer != nullptr ? std::optional(stream_.writer->heard.load()) : std::nullopt;
}

void
Intake::push(const Writer *writer, Batch batch)
{
	Lock lock(mutex_);

	if (stream_.writer != writer)
		throw Failure(TIPPY_FAULT_UNREACHABLE, "another connection has taken over writing");
	if (batch.sequence == 0 || (stream_.received > 0 && batch.sequence != stream_.received + 1))
		throw malformed("a batch is out of order");
	if (stream_.batches.size() == batch_slots)
		throw malformed("too many batches are in flight");
	stream_.received = batch.sequence;
	stream_.batches.push_back(std::make_shared<Batch>(std::move(batch)));
	arrived_.notify_one();
}

Progress
Intake::progress()
{
	Lock lock(mutex_);
	TippyEngineError error = {};
	Progress progress;

	progress.applied = stream_.applied;
	progress.durable = stream_.durable;
	progress.point = point_;
	if (!tippy_engine_is_healthy(engine_, &error))
		progress.trouble = {error.fault, error.message};

	/* The engine waits out a full disk without failing. */
	progress.stuck =
		write_failed_ || point_failed_ || (error.fault == TIPPY_FAULT_DISK_FULL && !stream_.batches.empty());
	return progress;
}

void
Intake::ring() const
{
	if (stream_.writer != nullptr)
		stream_.writer->bell.ring();
}

void
Intake::announce()
{
	Lock lock(mutex_);

	ring();
}

void
Intake::run_applier()
{
	for (Lock lock(mutex_);; ring())
	{
		arrived_.wait(lock, [this] { return !stream_.batches.empty(); });

		std::shared_ptr<Batch> batch = stream_.batches.front();
		uint64_t stream = streams_;
		TippyEngineError error;

		lock.unlock();
		set_state(batch->state);

		bool written =
			batch->entries.empty() || tippy_engine_write(engine_, batch->entries.data(), batch->entries.size(), &error);

		if (!written)
			std::this_thread::sleep_for(retry_pause);
		lock.lock();

		write_failed_ = !written;
		if (!written || stream != streams_)
			continue;
		stream_.batches.pop_front();
		stream_.applied = batch->sequence;
		if (batch->position != TIPPY_POSITION_SAME)
			stream_.position = batch->position;
		if (batch->then_point)
		{
			stream_.wanted_durable = batch->sequence;
			point_wanted_.notify_one();
		}
	}
}

void
Intake::run_keeper()
{
	auto is_wanted = [this] { return stream_.wanted_durable > stream_.durable; };

	for (Lock lock(mutex_);;)
	{
		bool wanted = point_wanted_.wait_for(lock, release_interval, is_wanted);
		uint64_t stream = streams_;
		uint64_t applied = stream_.applied;
		uint64_t position = stream_.position;
		uint64_t point = point_;
		TippyEngineError error;

		lock.unlock();

		bool made = wanted ? tippy_engine_sync(engine_, position, &error) : tippy_engine_release(engine_, &error);

		if (wanted && made)
			made = guard(&error, [&] { point = points_.newest().number; });
		if (!made)
			std::this_thread::sleep_for(retry_pause);
		lock.lock();

		point_ = point;
		point_failed_ = wanted && !made;
		if (wanted && made && stream == streams_)
			stream_.durable = applied;
		if (wanted || !made)
			ring();
	}
}

} // namespace tippy::memnode

/*
 * tenant.h
 *	  The one store that a process of the daemon serves, in its working directory.
 *
 * Any session's thread may call.  Everything throws.
 */
#ifndef TIPPY_MEMNODE_TENANT_H
#define TIPPY_MEMNODE_TENANT_H

#include "memnode/daemon/intake.h"
#include "memnode/daemon/shelf.h"
#include "store/point.h"

namespace tippy::memnode
{

/* A store from its first Feed on.  It is never closed. */
struct OpenStore
{
	OpenStore(TippyEngine *engine, const Points &points, const Account &account, uint64_t overhead,
			  uint64_t incarnation);

	TippyEngine *const engine;
	Shelf shelf;
	Intake intake;
};

/* While one exists, the files of the newest point stay. */
struct Pin
{
	Pin();
	Pin(const Pin &) = delete;
	Pin &operator=(const Pin &) = delete;
	~Pin();
};

class Tenant
{
public:
	Tenant(const Settings &settings, const Assignment &assignment);

	/* These two fill a new store. */
	void put(const Put &piece);
	void import(const Listing &listing);

	/* Returns the state.  Ends the process if that has run LevelDB, so that the next one can roll back. */
	std::string claim(const Claim &claim);
	void turn(const Turns &turns);

	Listing newest();
	std::string fetch(const Fetch &piece) const;

	OpenStore *feed(const Feed &request, Writer *writer);
	OpenStore *open_store() const;

	/* End the process, and remove a new store that was never claimed. */
	[[noreturn]] void quit();

	void log(const std::string &text) const;

	const Settings &settings;
	const std::string name;
	const uint64_t incarnation;
	const Account account;

private:
	void check_turn(const Turns &turns) const;
	void set_turn(const std::string &turn);
	void check_unclaimed() const;
	void await_end_of_writer() const;
	void open(const Feed &request);
	std::string recover();

	std::atomic<OpenStore *> open_{nullptr};

	std::mutex mutex_; /* guards what follows */
	TippyEngineOptions options_;
	std::string turn_;
	bool unclaimed_;
	uint64_t imported_bytes_ = 0;
};

/* Serve a connection until it ends. */
void run_session(Tenant *tenant, int descriptor);

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_TENANT_H */

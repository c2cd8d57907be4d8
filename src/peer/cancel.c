/*
 * cancel.c
 *	  Send a cancel request without blocking.
 *
 * Before version 17 libpq can only cancel by blocking, so a thread does it.
 * The thread calls nothing of the server's and takes no signals.
 */
#include "postgres.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#include "peer/cancel.h"

struct TippyCancel
{
	PGcancel *request;
	atomic_int owners; /* the thread and the caller; the last to leave frees it */
};

void
tippy_cancel_free(TippyCancel *cancel)
{
	if (atomic_fetch_sub(&cancel->owners, 1) == 1)
	{
		PQfreeCancel(cancel->request);
		free(cancel);
	}
}

static void *
send_cancel(void *argument)
{
	TippyCancel *cancel = argument;
	char error[256];

	/* The caller repeats a cancel that had no effect, for whatever reason. */
	(void) PQcancel(cancel->request, error, sizeof(error));
	tippy_cancel_free(cancel);
	return NULL;
}

TippyCancel *
tippy_cancel_start(PGconn *connection)
{
	TippyCancel *cancel = malloc(sizeof(TippyCancel));
	sigset_t all;
	sigset_t saved;
	pthread_t thread;
	int error;

	if (!cancel)
		return NULL;
	cancel->request = PQgetCancel(connection);
	atomic_init(&cancel->owners, 2);

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &saved);
	error = pthread_create(&thread, NULL, send_cancel, cancel);
	pthread_sigmask(SIG_SETMASK, &saved, NULL);

	if (error != 0)
	{
		PQfreeCancel(cancel->request);
		free(cancel);
		return NULL;
	}
	pthread_detach(thread);
	return cancel;
}

bool
tippy_cancel_is_done(TippyCancel *cancel)
{
	return atomic_load(&cancel->owners) == 1;
}

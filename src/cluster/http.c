/*
 * http.c
 *	  Drive libcurl from PostgreSQL's event loop.
 *
 * libcurl tells us which sockets to wait for, and we wait for them together
 * with the latch.  Its callbacks must not raise, so they use malloc().  Its
 * connections outlive requests.
 */
#include "postgres.h"

#include <curl/curl.h>
#include <signal.h>

#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/memutils.h"

#include "cluster/http.h"
#include "cluster/settings.h"
#include "common/compat.h"
#include "common/waits.h"

#define MAX_SOCKETS 16
#define MAX_ANSWER (16 * 1024 * 1024)
#define CONNECT_TIMEOUT_MS 2000L
#define KEEPALIVE_SECONDS 10L

/* This makes an etcd that has no leader say so instead of keeping silent. */
#define LEADER_HEADER "Grpc-Metadata-hasleader: true"

typedef struct Transfer
{
	CURL *handle; /* NULL unless it is under way */
	CURLcode result;
	char error[CURL_ERROR_SIZE];
	char *answer; /* malloc'd */
	size_t length;
} Transfer;

typedef struct Socket
{
	curl_socket_t descriptor;
	int events;
} Socket;

static CURLM *multi;
static struct curl_slist *headers;
static Socket sockets[MAX_SOCKETS];
static int nsockets;
static Transfer request;
static Transfer stream;

static int
track_socket(CURL *handle, curl_socket_t descriptor, int what, void *argument, void *socket_argument)
{
	int i = 0;

	while (i < nsockets && sockets[i].descriptor != descriptor)
		i++;
	if (i < nsockets)
		sockets[i] = sockets[--nsockets];
	if (what == CURL_POLL_REMOVE || what == CURL_POLL_NONE)
		return 0;
	if (nsockets == MAX_SOCKETS)
		return -1;

	sockets[nsockets].descriptor = descriptor;
	sockets[nsockets++].events =
		(what & CURL_POLL_IN ? WL_SOCKET_READABLE : 0) | (what & CURL_POLL_OUT ? WL_SOCKET_WRITEABLE : 0);
	return 0;
}

static size_t
receive(char *data, size_t size, size_t count, void *argument)
{
	Transfer *transfer = argument;
	char *answer;

	if (transfer->length + count > MAX_ANSWER)
		return 0;
	answer = realloc(transfer->answer, transfer->length + count + 1);
	if (answer == NULL)
		return 0;
	memcpy(answer + transfer->length, data, count);
	answer[transfer->length + count] = '\0';
	transfer->answer = answer;
	transfer->length += count;
	return count;
}

static void
start_library(void)
{
	if (multi != NULL)
		return;

	if (curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK)
		headers = curl_slist_append(NULL, LEADER_HEADER);
	if (headers != NULL)
		multi = curl_multi_init();
	if (multi == NULL)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("could not initialize libcurl")));
	curl_multi_setopt(multi, CURLMOPT_SOCKETFUNCTION, track_socket);
	curl_multi_setopt(multi, CURLMOPT_MAXCONNECTS, 4L);
}

static void
end_transfer(Transfer *transfer)
{
	if (transfer->handle == NULL)
		return;
	curl_multi_remove_handle(multi, transfer->handle);
	curl_easy_cleanup(transfer->handle);
	transfer->handle = NULL;
}

void
tippy_http_authorize(const char *token)
{
	start_library();
	end_transfer(&stream);
	curl_slist_free_all(headers->next);
	headers->next = NULL;
	if (token != NULL && curl_slist_append(headers, psprintf("Authorization: %s", token)) == NULL)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("could not start an HTTP request")));
}

static bool
set_file(CURL *handle, CURLoption option, const char *path)
{
	return path[0] == '\0' || curl_easy_setopt(handle, option, path) == CURLE_OK;
}

static void
begin_transfer(Transfer *transfer, const char *url, const char *body, long timeout_ms)
{
	CURL *handle;

	start_library();
	end_transfer(transfer);
	transfer->error[0] = '\0';
	transfer->length = 0;

	handle = transfer->handle = curl_easy_init();
	if (handle == NULL || curl_easy_setopt(handle, CURLOPT_URL, url) != CURLE_OK ||
		curl_easy_setopt(handle, CURLOPT_COPYPOSTFIELDS, body) != CURLE_OK ||
		curl_easy_setopt(handle, CURLOPT_PROXY, "") != CURLE_OK ||
		!set_file(handle, CURLOPT_CAINFO, tippy_etcd_ca_file) ||
		!set_file(handle, CURLOPT_SSLCERT, tippy_etcd_cert_file) ||
		!set_file(handle, CURLOPT_SSLKEY, tippy_etcd_key_file))
	{
		end_transfer(transfer);
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("could not start an HTTP request")));
	}
	if (tippy_etcd_ca_file[0] != '\0')
		curl_easy_setopt(handle, CURLOPT_CAPATH, NULL);
	curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
	curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, (long) CURL_HTTP_VERSION_1_1);
	curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
	curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS, timeout_ms);
	curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT_MS, CONNECT_TIMEOUT_MS);
	curl_easy_setopt(handle, CURLOPT_TCP_KEEPALIVE, 1L);
	curl_easy_setopt(handle, CURLOPT_TCP_KEEPIDLE, KEEPALIVE_SECONDS);
	curl_easy_setopt(handle, CURLOPT_TCP_KEEPINTVL, KEEPALIVE_SECONDS);
	curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, transfer->error);
	curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive);
	curl_easy_setopt(handle, CURLOPT_WRITEDATA, transfer);
#if LIBCURL_VERSION_NUM >= 0x075700
	/* Abandon a name lookup that hangs, rather than wait for its thread. */
	curl_easy_setopt(handle, CURLOPT_QUICK_EXIT, 1L);
#endif
	if (curl_multi_add_handle(multi, handle) != CURLM_OK)
	{
		end_transfer(transfer);
		elog(ERROR, "libcurl refused a request");
	}
}

/* libcurl may start a thread to look up a name, which must inherit a mask that keeps our signals from it. */
static void
advance(curl_socket_t descriptor)
{
	sigset_t all;
	sigset_t saved;
	CURLMsg *message;
	int count;

	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &saved);
	curl_multi_socket_action(multi, descriptor, 0, &count);
	pthread_sigmask(SIG_SETMASK, &saved, NULL);

	while ((message = curl_multi_info_read(multi, &count)) != NULL)
	{
		Transfer *transfer = message->easy_handle == stream.handle ? &stream : &request;

		transfer->result = message->data.result;
		end_transfer(transfer);
	}
}

void
tippy_http_wait(long timeout_ms)
{
	WaitEvent events[MAX_SOCKETS + 2];
	WaitEventSet *set;
	long timer;
	int count;

	start_library();
	if (curl_multi_timeout(multi, &timer) == CURLM_OK && timer >= 0)
		timeout_ms = Min(timeout_ms, timer);

	set = tippy_create_wait_set(lengthof(events));
	AddWaitEventToSet(set, WL_LATCH_SET, PGINVALID_SOCKET, MyLatch, NULL);
	AddWaitEventToSet(set, WL_EXIT_ON_PM_DEATH, PGINVALID_SOCKET, NULL, NULL);
	for (int i = 0; i < nsockets; i++)
		AddWaitEventToSet(set, sockets[i].events, sockets[i].descriptor, NULL, NULL);
	count = WaitEventSetWait(set, timeout_ms, events, lengthof(events), tippy_wait_event(TIPPY_WAIT_ETCD));
	FreeWaitEventSet(set);

	for (int i = 0; i < count; i++)
	{
		if (events[i].events & WL_LATCH_SET)
			ResetLatch(MyLatch);
		else
			advance(events[i].fd);
	}
	advance(CURL_SOCKET_TIMEOUT);
	CHECK_FOR_INTERRUPTS();
}

char *
tippy_http_post(const char *url, const char *body, long timeout_ms, char **failure)
{
	begin_transfer(&request, url, body, timeout_ms);
	PG_TRY();
	{
		while (request.handle != NULL)
			tippy_http_wait(timeout_ms);
	}
	PG_FINALLY();
	{
		end_transfer(&request);

		/* We may have swallowed a wake-up that was meant for the caller's loop. */
		SetLatch(MyLatch);
	}
	PG_END_TRY();

	if (request.result == CURLE_OK)
		return request.length > 0 ? pnstrdup(request.answer, request.length) : pstrdup("");
	*failure = pstrdup(request.error[0] != '\0' ? request.error : curl_easy_strerror(request.result));
	return NULL;
}

void
tippy_http_stream_open(const char *url, const char *body)
{
	begin_transfer(&stream, url, body, 0);
}

void
tippy_http_stream_close(void)
{
	end_transfer(&stream);
}

bool
tippy_http_stream_is_open(void)
{
	return stream.handle != NULL;
}

char *
tippy_http_stream_take(void)
{
	size_t length = stream.length;
	char *lines;

	while (length > 0 && stream.answer[length - 1] != '\n')
		length--;
	if (length == 0)
		return NULL;
	lines = pnstrdup(stream.answer, length);
	stream.length -= length;
	memmove(stream.answer, stream.answer + length, stream.length);
	return lines;
}

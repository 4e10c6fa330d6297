#include "transport/mpi/job.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <future>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "core/text.h"
#include "core/wire.h"

namespace jaxcoll::mpi {
namespace {

using namespace std::chrono_literals;

constexpr int kMaxTag = 32767;  // The least that the standard allows.

std::atomic<bool> peer_gone = false;  // Publishes nothing else.

// MPI's set-up calls block and cannot be interrupted. So they run on threads of their own, which
// are left behind if the group ends first.
template <typename Future>
Status Await(const Future& future, const Health& health) {
  while (future.wait_for(20ms) != std::future_status::ready) {
    if (Status ended = health(); !ended.ok()) {
      peer_gone.store(true);
      return ended;
    }
  }
  return {};
}

template <typename Step>
std::invoke_result_t<Step> RunAside(Step step, const Health& health) {
  std::packaged_task<std::invoke_result_t<Step>()> task(std::move(step));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  JAXCOLL_TRY(Await(result, health));
  return result.get();
}

// MPI has to end on the thread that started it. Never destroyed.
class MainThread {
 public:
  explicit MainThread(const Api& api) {
    std::thread([this, &api] {
      int provided;
      starting_.set_value(api.Check(api.Init_thread(nullptr, nullptr, kThreadMultiple, &provided),
                                    "MPI_Init_thread"));
      exiting_.get_future().wait();
      if (api.initialized() && !api.finalized()) api.Finalize();
      ending_.set_value();
    }).detach();
  }

  const std::shared_future<Status>& started() const { return started_; }

  // MPI_Finalize waits for all ranks. One that failed skips it, so that the launcher ends the job.
  static void AtExit(int status, void* self) {
    MainThread& thread = *static_cast<MainThread*>(self);
    if (status != 0 || getpid() != thread.pid_) return;
    thread.exiting_.set_value();
    const std::future<void> ended = thread.ending_.get_future();
    if (peer_gone.load()) {
      ended.wait_for(5s);
    } else {
      ended.wait();
    }
  }

 private:
  const pid_t pid_ = getpid();
  std::promise<Status> starting_;
  const std::shared_future<Status> started_ = starting_.get_future();
  std::promise<void> exiting_, ending_;
};

Status Start(const Api& api, const Health& health) {
  static std::mutex mutex;
  static MainThread* thread = nullptr;
  static std::once_flag registered;
  std::unique_lock lock(mutex);
  if (!thread && api.initialized()) return {};
  if (!thread) thread = std::make_unique<MainThread>(api).release();
  lock.unlock();
  JAXCOLL_TRY(Await(thread->started(), health));
  // Only now, so that it runs before the exit handlers that MPI has set.
  std::call_once(registered, [] { on_exit(MainThread::AtExit, thread); });
  return thread->started().get();
}

// A failed MPI_Init ends the process, so rule out what can be known before.
Result<const Api*> Prepare() {
  JAXCOLL_ASSIGN(const Api* api, LoadApi());
  if (api->finalized()) {
    return Status(Code::kUsage, "MPI has been finalized. Make communicators before that.");
  }
  if (!api->initialized() && !Launched()) {
    return Status(Code::kUsage,
                  "the mpi transport, which CPU ranks on several hosts need, works only in a job "
                  "that an MPI launcher started. Start the ranks with mpiexec, or with srun "
                  "--mpi=pmi2 (MPICH) or --mpi=pmix (Open MPI).");
  }
  return api;
}

struct Place {
  int rank;  // In MPI_COMM_WORLD.
  int size;
  int tag;  // Keeps apart groups that are made at the same time.
};

Result<Place> FindPlace(const Api& api, const Health& health) {
  JAXCOLL_TRY(Start(api, health));
  int level;
  JAXCOLL_TRY(api.Check(api.Query_thread(&level), "MPI_Query_thread"));
  if (level < kThreadMultiple) {
    return Status(Code::kUsage,
                  Cat(api.path, " runs at thread level ", level,
                      ", but XLA calls it from several threads. Start it with MPI_THREAD_MULTIPLE "
                      "(mpi4py.rc.thread_level = 'multiple')."));
  }
  Place place = {.tag = static_cast<int>(std::random_device()() % kMaxTag)};
  JAXCOLL_TRY(api.Check(api.Comm_rank(api.comm_world, &place.rank), "MPI_Comm_rank"));
  JAXCOLL_TRY(api.Check(api.Comm_size(api.comm_world, &place.size), "MPI_Comm_size"));
  return place;
}

Result<std::vector<Place>> SharePlaces(const Result<Place>& mine, Peers& peers) {
  JAXCOLL_ASSIGN(const std::vector<Place> places,
                 wire::Share(peers, mine.value_or_default(), mine.status()));
  std::map<int, int> holders;
  for (int rank = 0; rank < peers.size(); ++rank) {
    const Place& place = places[rank];
    const auto [holder, added] = holders.try_emplace(place.rank, rank);
    if (added && place.size == places[0].size && place.rank >= 0 && place.rank < place.size)
      continue;
    const int other = added ? 0 : holder->second;
    return Status(
        Code::kUsage,
        Cat("ranks ", other, " and ", rank,
            " are not two processes of one MPI job: ", "MPI calls them ", places[other].rank,
            " of ", places[other].size, " and ", place.rank, " of ", place.size,
            ". Start all ranks with one mpiexec, of the "
            "same MPI as the library that they load, or with an srun --mpi= that it supports."),
        {rank});
  }
  return places;
}

// Open MPI makes a communicator by sending messages on its parent, which a user's wildcard receive
// could take. So the first group that has all the job's processes leaves a copy of the world.
Result<Handle> ParentFor(const Api& api, const std::vector<Place>& places) {
  static std::atomic<Handle> copy = 0;  // Publishes the finished communicator.
  if (std::ssize(places) == places[0].size && !copy.load()) {
    Handle made = 0;
    JAXCOLL_TRY(api.Check(api.Comm_dup(api.comm_world, &made), "MPI_Comm_dup"));
    copy.store(made);
  }
  return copy.load() ? copy.load() : api.comm_world;
}

Result<Handle> CreateComm(const Api& api, const std::vector<Place>& places) {
  std::vector<int> ranks;
  for (const Place& place : places) ranks.push_back(place.rank);
  JAXCOLL_ASSIGN(const Handle parent, ParentFor(api, places));
  Handle world = 0, group = 0, comm = 0;
  JAXCOLL_TRY(api.Check(api.Comm_group(parent, &world), "MPI_Comm_group"));
  const int included = api.Group_incl(world, std::ssize(ranks), ranks.data(), &group);
  api.Group_free(&world);
  JAXCOLL_TRY(api.Check(included, "MPI_Group_incl"));
  const int created = api.Comm_create_group(parent, group, places[0].tag, &comm);
  api.Group_free(&group);
  JAXCOLL_TRY(api.Check(created, "MPI_Comm_create_group"));
  JAXCOLL_TRY(
      api.Check(api.Comm_set_errhandler(comm, api.errors_return), "MPI_Comm_set_errhandler"));
  return comm;
}

}  // namespace

Result<MpiComm> Join(Peers& peers) {
  // Starting MPI waits for the other ranks, so first learn that all of them can start it.
  const Result<const Api*> prepared = Prepare();
  JAXCOLL_TRY(peers.Share("", prepared.status()).status());
  const Api* api = *prepared;
  const Health health = [&] { return peers.Health(); };
  JAXCOLL_ASSIGN(const std::vector<Place> places, SharePlaces(FindPlace(*api, health), peers));

  const Result<Handle> comm = RunAside([api, places] { return CreateComm(*api, places); }, health);
  JAXCOLL_TRY(peers.Share("", comm.status()).status());
  return MpiComm{api, *comm};
}

Result<std::vector<std::string>> AllgatherWorld(std::string bytes, const Health& health) {
  JAXCOLL_ASSIGN(const Api* api, Prepare());
  JAXCOLL_ASSIGN(const Place place, FindPlace(*api, health));
  const auto gather = [api, place, bytes]() -> Result<std::vector<std::string>> {
    const int length = std::ssize(bytes);
    std::string all(bytes.size() * place.size, '\0');
    JAXCOLL_TRY(api->Check(api->Allgather(bytes.data(), length, api->byte, all.data(), length,
                                          api->byte, api->comm_world),
                           "MPI_Allgather"));
    std::vector<std::string> parts;
    for (int rank = 0; rank < place.size; ++rank)
      parts.push_back(all.substr(rank * length, length));
    return parts;
  };
  return RunAside(gather, health);
}

void NoteEnd(const Status& cause) {
  if (cause.code() != Code::kAborted) peer_gone.store(true);
}

}  // namespace jaxcoll::mpi

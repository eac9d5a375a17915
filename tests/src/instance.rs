//! The ranks of one server, driven in step.

use std::net::SocketAddr;

use disagg_transceiver::{Error, RequestParams, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Command, Hosting, Job, Spec, View, Worker, eventually};

/// Running ranks. A test ends by [stopping](Self::stop) them, which is when leaks show.
#[must_use]
pub struct Instance {
    /// Its ranks, in order.
    pub ranks: Vec<Worker>,
    pub(crate) spec: Spec,
}

impl Instance {
    /// Starts instances side by side.
    #[track_caller]
    pub fn start<const N: usize>(specs: [Spec; N], hosting: &Hosting) -> [Self; N] {
        let mut instances = specs.map(|spec| Self::launch(spec, hosting));
        for instance in &mut instances {
            for (rank, started) in instance.answers().into_iter().enumerate() {
                assert!(started.is_ok(), "rank {rank} did not start: {started:?}");
            }
        }
        instances
    }

    /// Why each rank of an instance refuses to start.
    pub fn refusals(spec: Spec, hosting: &Hosting) -> Vec<Error> {
        let mut instance = Self::launch(spec, hosting);
        let errors = instance.answers().into_iter().map(|started| started.expect_err("a refusal")).collect();
        instance.ranks.iter_mut().for_each(Worker::join);
        errors
    }

    /// `get_disaggregated_params`, on which all ranks must agree.
    pub fn params(&mut self) -> RequestParams {
        let views = self.run(&Command::Look);
        assert!(views.iter().all(|view| view.params == views[0].params), "{views:#?}");
        views[0].params.clone()
    }

    /// Has this context instance admit a request, and `generation` expect it.
    pub fn admit(&mut self, generation: &mut Self, id: u64, prompt_tokens: u32) -> Job {
        let job = Job::new(self.params().with_id(id), prompt_tokens);
        self.run(&Command::Admit(job.clone()));
        generation.run(&Command::Expect(job.clone()));
        job
    }

    /// Gives every rank a command, and does not wait.
    pub fn tell(&mut self, command: &Command) {
        self.ranks.iter_mut().for_each(|rank| rank.tell(command));
    }

    /// Each rank's next answer.
    pub fn answers(&mut self) -> Vec<Result<View>> {
        self.ranks.iter_mut().map(Worker::answer).collect()
    }

    /// Each rank's next answer, which must be a success.
    #[track_caller]
    pub fn views(&mut self) -> Vec<View> {
        self.answers().into_iter().collect::<Result<_>>().expect("the command succeeds on every rank")
    }

    /// Gives every rank a command, which must succeed.
    #[track_caller]
    pub fn run(&mut self, command: &Command) -> Vec<View> {
        self.tell(command);
        self.views()
    }

    /// Gives every rank a command, and returns what each made of it.
    pub fn attempt(&mut self, command: &Command) -> Vec<Result<View>> {
        self.tell(command);
        self.answers()
    }

    /// Repeats a command until every rank passes `test`.
    #[track_caller]
    pub fn until(&mut self, command: &Command, test: impl Fn(&View) -> bool) -> Vec<View> {
        eventually(|| {
            let views = self.run(command);
            if views.iter().all(&test) { Ok(views) } else { Err(views) }
        })
    }

    /// Waits until some of a request that is not complete has reached every rank.
    pub fn wait_for_first_bytes(&mut self) {
        eventually(|| {
            // A rank's check fails once any byte outside a complete request has changed.
            let all_have_changed = self.attempt(&Command::Verify).iter().all(Result::is_err);
            if all_have_changed { Ok(()) } else { Err("no byte") }
        });
    }

    /// Polls with `status` until a request has failed or been cancelled on every rank.
    #[track_caller]
    pub fn wait_for_error(&mut self, status: fn(Option<usize>) -> Command, id: u64) -> Vec<View> {
        self.until(&status(Some(0)), |view| view.failed.contains(&id) || view.cancelled.contains(&id))
    }

    /// Polls with `status` until a request has been released.
    #[track_caller]
    pub fn wait_for_release(&mut self, status: fn(Option<usize>) -> Command, id: u64) -> Vec<View> {
        self.until(&status(Some(0)), |view| view.released.contains(&id))
    }

    /// Has this context instance give up a request, rather than keep it for a retry.
    #[track_caller]
    pub fn give_up(&mut self, id: u64) {
        self.run(&Command::Cancel(id));
        self.wait_for_release(Command::ContextStatus, id);
    }

    /// Forgets the requests, and waits until no page and no session is left.
    #[track_caller]
    pub fn retire(&mut self) {
        self.until(&Command::Retire, |view| {
            view.used_pages == 0 && view.sessions == 0 && view.receives_are_over
        });
    }

    /// Retires and shuts down. No thread, descriptor, port, mapping or file of a rank's process may remain.
    #[track_caller]
    pub fn stop(mut self) {
        self.retire();
        self.ranks.iter_mut().for_each(|rank| rank.send(&None::<Command>));
        self.ranks.iter_mut().for_each(Worker::join);
    }

    pub(crate) fn dp_groups(&self) -> u32 {
        let topology = self.spec.topology();
        let model = &self.spec.model;
        topology
            .ranks()
            .map(|rank| rank.holding(model).expect("a valid rank").dp_rank() + 1)
            .max()
            .unwrap_or(1)
    }

    fn launch(spec: Spec, hosting: &Hosting) -> Self {
        // Dozens of ranks in one process need more than the usual 1,024 descriptors.
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        let mut ranks: Vec<_> = (0..spec.ranks).map(|rank| Worker::spawn(&spec, rank, hosting)).collect();
        let group: SocketAddr = ranks[0].receive();
        ranks[1..].iter_mut().for_each(|rank| rank.send(&group));
        Self { ranks, spec }
    }
}

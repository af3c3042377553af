//! Which function serves each route of the API.

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{post, put};
use coppice_machine::Caller;
use coppice_runtime::Error;
use coppice_runtime::api::{self, Operation};

use super::Server;
use super::requests::{BlockingRequester, answer, handle, receive_input, refuse, respond};
use crate::daemon::Daemon;
use crate::operations::transfer::{self, pull, push};
use crate::operations::{
    allow, apply, attach, branches, checkout, collect, configure, create, exec, files, fork, git_branch, graph,
    handlers, images, inspect, merge, policy, ports, profiles, read, replay, rollback, run, spawn, status, sync, thin,
    transcripts, undo, verify, watch, watch_files,
};

const MAX_REQUEST_BYTES: usize = 64 << 20;

type Perform<On, O> = fn(&On, O, &dyn Caller) -> Result<<O as Operation>::Reply>;

struct Routes(Router<Arc<Server>>);

impl Routes {
    fn serve<O: Operation>(
        self,
        perform: impl Fn(&Server, O, &dyn Caller) -> Result<O::Reply> + Copy + Send + Sync + 'static,
    ) -> Self {
        let handler = post(move |State(server), headers, body| {
            handle(
                server,
                O::ROUTE.to_owned(),
                headers,
                body,
                Box::new(move |server, body, caller| answer(body, |request| Ok(perform(server, request, caller)?))),
            )
        });
        Self(self.0.route(&format!("/v1/{}", O::ROUTE), handler))
    }

    /// Adds an operation that has the store in use from start to end, so that `gc` removes nothing meanwhile.
    fn using_store<O: Operation>(self, perform: Perform<Daemon, O>) -> Self {
        self.serve(move |server, request, caller| {
            let _in_use = server.daemon.store.in_use();
            perform(&server.daemon, request, caller)
        })
    }

    /// Adds an operation that may wait long, and so says itself when it has the store in use.
    fn add<O: Operation>(self, perform: Perform<Daemon, O>) -> Self {
        self.serve(move |server, request, caller| perform(&server.daemon, request, caller))
    }
}

pub fn router(server: Arc<Server>) -> Router {
    let Routes(router) = Routes(Router::new())
        .using_store(apply::apply)
        .using_store(branches::list_branches)
        .using_store(create::create)
        .using_store(fork::fork)
        .using_store(git_branch::make_git_branch)
        .using_store(graph::graph)
        .using_store(images::add_image)
        .using_store(images::build_image)
        .using_store(images::commit_image)
        .using_store(images::list_images)
        .using_store(images::remove_image)
        .using_store(inspect::inspect)
        .using_store(policy::show_policy)
        .using_store(pull::pull)
        .using_store(push::push)
        .using_store(read::diff)
        .using_store(read::log)
        .using_store(read::note)
        .using_store(read::show)
        .using_store(read::transcript)
        .using_store(rollback::rollback)
        .using_store(thin::thin)
        .using_store(collect::expire)
        .using_store(transcripts::bring_transcripts)
        .using_store(undo::redo)
        .using_store(undo::undo)
        .using_store(verify::verify)
        .add(allow::allow)
        .add(attach::attach)
        .add(attach::detach)
        .add(attach::wait)
        .add(branches::list_processes)
        .add(branches::pause)
        .add(branches::resume)
        .add(checkout::checkout)
        .add(collect::collect)
        .add(configure::configure)
        .add(exec::append)
        .add(exec::exec)
        .add(exec::record)
        .add(exec::resize)
        .add(exec::shell)
        .add(files::edit_files)
        .add(files::list_files)
        .add(collect::await_gc)
        .add(files::read_file)
        .add(handlers::handle)
        .add(handlers::release)
        .add(merge::merge)
        .add(ports::close_port)
        .add(ports::connect)
        .add(ports::forward_port)
        .add(ports::list_ports)
        .add(profiles::list_profiles)
        .add(read::body)
        .add(read::cat)
        .add(read::pack)
        .add(replay::replay)
        .add(run::run)
        .add(run::say)
        .add(spawn::join)
        .add(spawn::list)
        .add(spawn::send)
        .add(spawn::spawn)
        .add(status::status)
        .add(sync::sync)
        .add(transfer::list_remote)
        .add(watch::watch)
        .add(watch_files::watch_files)
        .serve(discard)
        .serve(stop);
    let extension = post(|State(server), Path(route): Path<String>, headers, body| {
        handle(
            server,
            format!("session/{route}"),
            headers,
            body,
            Box::new(move |server, body, caller| {
                answer(body, |request| server.extension.perform(&route, request, &BlockingRequester(caller)))
            }),
        )
    });
    let unknown = || async {
        let error = Error::not_found("the running daemon has no such operation");
        refuse(StatusCode::NOT_FOUND, error.hint("it may be an older one: run `coppice daemon stop`"))
    };
    router
        .route("/v1/input/{token}", put(receive_input))
        .route("/v1/decide", post(decide))
        .route("/v1/session/{route}", extension)
        .fallback(unknown)
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
        .with_state(server)
}

fn discard(server: &Server, request: api::Discard, caller: &dyn Caller) -> Result<api::Branch> {
    branches::discard(&server.daemon, request, caller).inspect(|branch| server.extension.note_discarded(&branch.name))
}

fn stop(server: &Server, request: api::Stop, caller: &dyn Caller) -> Result<api::Daemon> {
    let status = status::status(&server.daemon, api::Status::new(), caller)?;
    server.stop(request.force, &|warning| caller.warn(warning))?;
    server.stopped.notify_one();
    Ok(status)
}

/// Hands a verdict to the effect that is waiting for it. That never blocks, so it gets no thread of its own.
async fn decide(State(server): State<Arc<Server>>, body: Bytes) -> Response {
    let (status, line) = match answer(&body, |request| server.daemon.supervision.handlers.decide(request)) {
        Ok(line) => (StatusCode::OK, line),
        Err(error) => super::requests::line_for(error),
    };
    respond(status, line.into())
}

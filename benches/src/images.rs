//! Branches on images of two sizes, and their steps' way to another store.

use std::cell::LazyCell;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_runtime::api;

use crate::results::{Bench, timed};
use crate::subject::{FIRST_COMMAND, Readiness, SERVE, SERVES, STEP, Subject, make_project};

const FILE_BYTES: usize = 100_000;
/// Each with the number of files of random bytes that it has beside bash and Python.
const SIZES: [(&str, usize); 2] = [("small", 0), ("large", 50_000)];

/// With no files added, it is the image that Docker gets.
pub fn make_image(scratch: &Path, files: usize) -> Result<PathBuf> {
    let archive = scratch.join(format!("image-{files}.tar"));
    if !archive.exists() {
        let (mut builder, mut bytes) = (tar::Builder::new(File::create(&archive)?), vec![0; FILE_BYTES]);
        let (mut header, mut random) = (tar::Header::new_gnu(), fastrand::Rng::with_seed(0));
        header.set_size(FILE_BYTES as u64);
        header.set_mode(0o644);
        for file in 0..files {
            random.fill(&mut bytes);
            builder.append_data(&mut header, format!("opt/{}/{file}", file / 100), &*bytes)?;
        }
        builder.finish()?;
        crate::docker::pack(&archive, &make_project(scratch, 50)?)?;
    }
    Ok(archive)
}

struct OnImage {
    subject: Subject,
    create: api::Create,
    note: String,
}

impl OnImage {
    fn start(scratch: &Path, files: usize) -> Result<Self> {
        let (archive, mut create) = (make_image(scratch, files)?, api::Create::new("main", ""));
        create.image.insert(api::Image::new(archive.to_string_lossy())).workdir =
            Some(make_project(scratch, 50)?.into());
        let (start, subject) = (Instant::now(), Subject::start_with(scratch, &create, SERVE)?);
        let (megabytes, time) = (archive.metadata()?.len() / 1_000_000, start.elapsed());
        Ok(Self { subject, create, note: format!("{megabytes} MB took {time:.1?} to unpack, start and sync") })
    }

    /// A variable that no start has had gives it a policy for which nothing is ready.
    fn time_start(&self, is_prepared: bool, command: Option<&str>) -> Result<Duration> {
        let (Self { subject, .. }, mut create) = (self, self.create.clone());
        create.name = "try".to_owned();
        create.env.extend((!is_prepared).then(|| ("TRY".to_owned(), fastrand::u64(..).to_string().into())));
        let time = timed(|| {
            subject.client.call(&create)?;
            command.map(|command| subject.exec("try", command)).transpose()
        })?;
        subject.exec("try", "[[ -s module-0/0.txt && ! -e /usr/bin/ls ]]")?;
        subject.discard("try").map(|()| time)
    }
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    for (size, files) in SIZES {
        let image = LazyCell::new(|| OnImage::start(scratch, files).expect("unpacking failed"));
        for (work, readiness) in [("fork", Readiness::Prepared), ("first fork", Readiness::NeverForked)] {
            bench.row(&format!("image/{work}, {size}"), 100, || {
                Ok(|| image.subject.time_fork(readiness, &format!("{SERVES} && {STEP}"), None, SERVES))
            });
        }
        for (work, is_prepared, command) in
            [("new", true, None), ("unprepared new", false, None), ("new and command", true, Some(FIRST_COMMAND))]
        {
            bench.row(&format!("image/{work}, {size}"), 100, || Ok(|| image.time_start(is_prepared, command)));
        }
        LazyCell::get(&image).inspect(|image| bench.note(format!("The {size} image: {}.", image.note)));
    }
    for work in ["fork", "first fork", "new"] {
        bench.ratio(&format!("image/{work}, large"), &format!("image/{work}, small"));
    }
    bench.ratio("docker/run on an image", "image/new, small");
    bench.ratio("docker/run on an image", "image/unprepared new, small");
    bench.ratio("docker/run and exec on an image", "image/new and command, small");
    SIZES.into_iter().for_each(|size| measure_journeys(bench, scratch, size));
}

/// Two stores that have `main`, and the folder between them.
struct Pair {
    here: Subject,
    there: Subject,
    remote: api::Remote,
    _folder: tempfile::TempDir,
}

impl Pair {
    fn start(scratch: &Path, files: usize) -> Result<Self> {
        let (here, folder) = (OnImage::start(scratch, files)?.subject, tempfile::tempdir_in(scratch)?);
        let remote = api::Remote::new(&folder.path().to_string_lossy());
        let pair = Self { here, there: Subject::empty(scratch)?, remote, _folder: folder };
        pair.push().and_then(|_| pair.pull_and_fork()).and_then(|_| pair.here.settle()).map(|()| pair)
    }

    fn push(&self) -> Result<u64> {
        let mut request = api::Push::new(self.here.last_step()?, self.remote.clone());
        request.name = Some("main".to_owned());
        Ok(self.here.client.call(&request)?.bytes)
    }

    fn pull_and_fork(&self) -> Result<Duration> {
        let time = timed(|| {
            self.there.client.call(&api::Pull::new(self.remote.clone(), "main"))?;
            self.there.fork("main", "try")
        })?;
        self.there.exec("try", SERVES)?;
        self.there.discard("try").map(|()| time)
    }
}

fn measure_journeys(bench: &mut Bench, scratch: &Path, (size, files): (&str, usize)) {
    let (pair, mut sent) =
        (LazyCell::new(|| Pair::start(scratch, files).expect("the first journey failed")), Vec::new());
    let step = || pair.here.exec("main", &format!("{SERVES} && {STEP}"));
    bench.row(&format!("remote/push of one more step, {size}"), 20, || {
        Ok(|| step().and_then(|_| timed(|| pair.push().map(|bytes| sent.push(bytes >> 10)))))
    });
    bench.row(&format!("remote/its pull and live fork, {size}"), 20, || {
        Ok(|| step().and_then(|_| pair.push()).and_then(|_| pair.pull_and_fork()))
    });
    sent.sort();
    if let Some((median, most)) = sent.get(sent.len() / 2).zip(sent.last()) {
        bench.note(format!(
            "On the {size} image, one more step sent {median} KiB at the median, and {most} KiB at most."
        ));
    }
}

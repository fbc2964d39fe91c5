//! The status page, in a real browser.

use nix::sys::signal::Signal;
use serde_json::json;

use super::{
    Api,
    browser::{Browser, ENTER, TAB},
    exchange,
};
use crate::{
    harness::{World, wait_until},
    scene::assert_has,
};

const HOSTILE: &str = "<img src=x onerror=alert(1)><script>document.title='owned'</script>\"'&amp;";

#[test]
fn the_page_is_live_keeps_names_as_text_and_works_by_keyboard_in_the_dark_and_on_a_phone() {
    let world = World::new();
    let periods = "[[runners.machine.autoscaling]]\nPeriods = [\"* * 10-15 * * mon-fri *\"]\nTimezone = \"Europe/Helsinki\"\nIdleCount = 2";
    let config = world.pool(&[], &format!("IdleCount = 1\nIdleTime = 600\n{periods}"));
    let config = format!("spotrunner.prices.spot.n1-standard-1 = 100\n{config}");
    let manager = world.start(&config);
    let (api, browser) = (Api::of(&world, &manager), Browser::open(&world));
    browser.visit(&format!("http://{}/", api.address));
    browser.press(&format!("wrong{ENTER}"));
    browser.shows("[role=alert]", "not a token of this manager");
    browser.value("document.getElementById('token').focus()");
    browser.press(&format!("{}{ENTER}", api.token));
    browser.shows("h1", "healthy");
    browser.console();

    let id = world.begin(world.held_job("job").named(HOSTILE));
    assert_has(&browser.shows("#pools", "step_script"), &[HOSTILE, &world.vm_of(id).name, "Next change"]);
    assert_eq!(browser.value("document.querySelectorAll('main img, main script').length"), 0);
    assert_has(&browser.shows("#schedule", "Europe/Helsinki"), &["2 at 10:00–16:00", "1 at 00:00–24:00"]);
    let height =
        |layer| browser.value(&format!("document.querySelector('path.{layer}').getBoundingClientRect().height"));
    wait_until("the chart to show the job", || {
        height("busy") != 0 && height("idle").as_f64() > height("busy").as_f64()
    });

    assert_has(&browser.shows("#cost", "group/"), &["Europe/Helsinki", "USD", "Lost to preemption", "network"]);

    browser.press(&TAB.repeat(2));
    let link = api.get("/jobs")["jobs"][0]["url"].take();
    assert_eq!(browser.value("document.activeElement.href"), link);
    world.write_config(&format!("{config}\nIdleTime = {HOSTILE:?}"));
    browser.shows("main > :first-child", "Fix: Correct the file");
    browser.shows("#events", "Keeping the old configuration");
    assert_eq!(browser.value("document.activeElement.href"), link, "a refresh keeps the focus");

    let mut backgrounds = Vec::new();
    for (width, scheme) in [(1200, "light"), (1200, "dark"), (360, "light")] {
        browser.emulate(width, scheme);
        backgrounds.push(browser.value("getComputedStyle(document.body).backgroundColor"));
        assert_eq!(browser.value("document.documentElement.scrollWidth"), width, "nothing sticks out");
        browser.screenshot(&format!("{width}-{scheme}"));
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
    let foreign = "performance.getEntriesByType('resource').filter(it => it.name !== location.href).length";
    assert_eq!((browser.value(foreign), browser.console()), (json!(0), json!([])));

    world.release("job");
    world.succeeded(id);
    manager.stop(Signal::SIGTERM);
    browser.shows("#connection", "does not answer");
    browser.value("document.getElementById('pause').focus()");
    browser.press(" ");
    assert_eq!(browser.value("document.getElementById('pause').ariaPressed"), "true");
}

#[test]
fn the_pages_cookie_opens_nothing_else() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], ""));
    let api = Api::of(&world, &manager);
    let form = ["Content-Type: application/x-www-form-urlencoded"];
    let answer = exchange(&api.address, "POST /", &form, &format!("token={}", api.token));
    assert!(answer.status == 303 && answer.head.contains("httponly") && !answer.head.contains(&api.token));
    let cookie = answer.head.split_once("set-cookie: ").unwrap().1.split_once(';').unwrap().0;
    let key = cookie.split_once('=').unwrap().1;
    let status = |request: &str, header: &str| exchange(&api.address, request, &[header], "").status;
    let (cookie, bearer) = (format!("Cookie: other=1; {cookie}"), format!("Authorization: Bearer {key}"));
    assert_eq!([status("GET /", &cookie), status(&format!("GET /?key={key}"), "Accept: */*")], [200, 200]);
    assert_eq!([status("POST /api/v1/drain", &cookie), status("POST /api/v1/drain", &bearer)], [401, 401]);
    assert_eq!(status(&format!("GET /?key={}", "0".repeat(64)), "Cookie: spotrunner="), 401);
}

use super::*;
use crate::RegionPrices;

const DAY: NaiveDate = NaiveDate::from_ymd_opt(2027, 1, 11).unwrap();

fn prices() -> Prices {
    let table = |price: f64| BTreeMap::from([("n2".to_owned(), price)]);
    let dear = RegionPrices { spot: table(2.0), ..RegionPrices::default() };
    Prices { spot: table(1.0), standard: table(5.0), regions: [("dear".into(), dear)].into(), ..Prices::default() }
}

fn spent(pool: &'static str, project: &'static str, job: &'static str, hours: [i64; 4]) -> Spent<'static> {
    Spent {
        day: DAY,
        pool,
        machine_type: "n2",
        spot: true,
        project,
        region: "",
        job,
        millis: hours.map(|it| it * 3_600_000),
    }
}

fn week() -> Vec<Spent<'static>> {
    vec![
        spent("ci", "acme/web/shop", "build", [2, 0, 0, 1]),
        Spent { region: "dear", ..spent("ci", "acme/web/blog", "test", [1, 0, 0, 0]) },
        Spent { spot: false, ..spent("ci", "acme/api", "build", [4, 0, 0, 0]) },
        Spent { day: DAY.pred_opt().unwrap(), ..spent("ci", "", "", [0, 2, 14, 0]) },
        spent("unused", "", "", [0, 0, 7, 0]),
    ]
}

fn cost(spent: &[Spent<'_>], by: Grouping, share_idle: bool, prices: &Prices) -> Cost {
    let filter = CostFilter { by: Some(by), share_idle: Some(share_idle), ..CostFilter::default() };
    let mut tally = Tally::new(&filter, DAY, Tz::UTC, prices);
    spent.iter().for_each(|spent| tally.add(spent));
    tally.finish()
}

fn rows(cost: &Cost) -> Vec<(&str, f64, f64)> {
    cost.rows.iter().map(|row| (row.name.as_str(), row.vm_hours.total, row.money.unwrap().total)).collect()
}

#[test]
fn a_pools_spare_time_goes_to_its_users_by_their_hours() {
    let plain = cost(&week(), Grouping::Group, false, &prices());
    assert_eq!(rows(&plain), [("(no project)", 23.0, 23.0), ("acme", 4.0, 20.0), ("acme/web", 4.0, 5.0)]);
    let shared = cost(&week(), Grouping::Group, true, &prices());
    assert_eq!(rows(&shared), [("acme", 12.0, 28.0), ("acme/web", 12.0, 13.0), ("(no project)", 7.0, 7.0)]);
    assert_eq!(shared.rows[0].vm_hours.parts(), [4.0, 1.0, 7.0, 0.0]);
    let jobs = cost(&week(), Grouping::Job, true, &prices());
    assert_eq!(rows(&jobs)[..2], [("acme/api: build", 12.0, 28.0), ("acme/web/shop: build", 9.0, 9.0)]);
}

#[test]
fn spot_saves_the_standard_price_of_the_hours_that_were_not_lost() {
    let priced = cost(&week(), Grouping::Pool, false, &prices());
    let Usage { spot, standard, .. } = priced.total;
    assert_eq!([spot.vm_hours, spot.money, standard.vm_hours, standard.money], [27.0, 28.0, 4.0, 20.0]);
    assert_eq!(priced.spot_saving, Some(26.0 * 5.0 - 28.0));
    let half_priced = Prices { standard: BTreeMap::new(), ..prices() };
    assert_eq!(cost(&week(), Grouping::Pool, false, &half_priced).spot_saving, None);
}

#[test]
fn two_managers_reports_add_up_to_one_of_all_their_hours() {
    for by in [Grouping::Project, Grouping::Group, Grouping::Job, Grouping::Pool, Grouping::Day] {
        let mut sum = cost(&week()[..2], by, false, &prices());
        sum.add(&cost(&week()[2..], by, false, &prices()));
        assert_eq!(serde_json::json!(sum), serde_json::json!(cost(&week(), by, false, &prices())));
    }
}

#[test]
fn a_region_without_its_own_price_has_the_general_one_and_never_another_regions() {
    let mut prices = prices();
    assert_eq!(["dear", "other", ""].map(|it| prices.hourly_in(it, "n2", true)), [Some(2.0), Some(1.0), Some(1.0)]);
    prices.spot.clear();
    assert_eq!(["dear", "other", ""].map(|it| prices.hourly_in(it, "n2", true)), [Some(2.0), None, Some(2.0)]);
}

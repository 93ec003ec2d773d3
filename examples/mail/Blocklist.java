import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.SQLException;

/** The addresses that must get no mail, in an H2 database. */
final class Blocklist {
    private static Connection database;

    private Blocklist() {}

    private static PreparedStatement prepare(String sql, String... values) throws SQLException {
        if (database == null) {
            String schema = "CREATE TABLE blocklist (address VARCHAR PRIMARY KEY)";
            database = DriverManager.getConnection("jdbc:h2:mem:mail;INIT=" + schema);
        }
        PreparedStatement statement = database.prepareStatement(sql);
        for (int position = 0; position < values.length; position++) {
            statement.setString(position + 1, values[position]);
        }
        return statement;
    }

    static synchronized boolean holds(String address) throws SQLException {
        try (PreparedStatement query = prepare("SELECT 1 FROM blocklist WHERE address = ?", address)) {
            return query.executeQuery().next();
        }
    }

    static synchronized void add(String address) throws SQLException {
        try (PreparedStatement change = prepare("INSERT INTO blocklist VALUES (?)", address)) {
            change.execute();
        }
    }

    static synchronized void clear() throws SQLException {
        try (PreparedStatement change = prepare("DELETE FROM blocklist")) {
            change.execute();
        }
    }
}

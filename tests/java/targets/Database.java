import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import java.sql.Statement;

/** Uses H2 properly, and then, if it has an argument, twice after a close. */
public final class Database {
    private static final String URL = "jdbc:h2:mem:shop;DB_CLOSE_DELAY=-1";

    private Database() {}

    static void misuse(Statement statement) {
        try {
            statement.execute("select 1");
        } catch (SQLException swallowed) {
            System.out.println("refused");
        }
    }

    public static void main(String[] arguments) throws SQLException {
        Connection connection = DriverManager.getConnection(URL);
        Statement first = connection.createStatement();
        first.execute("create table sale(id int)");
        first.close();
        for (int id = 0; id < 1000; id++) {
            try (Connection own = DriverManager.getConnection(URL);
                 PreparedStatement insert = own.prepareStatement("insert into sale values(?)")) {
                insert.setInt(1, id);
                insert.executeUpdate();
            }
        }
        Statement last = connection.createStatement();
        connection.close();
        if (arguments.length > 0) {
            misuse(first);
            misuse(last);
        }
    }
}
